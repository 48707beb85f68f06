#pragma once

#include <functional>
#include <string_view>

#include "pipeline/compile/layout/plan.h"
#include "pipeline/plan/cuts.h"
#include "troupe/error.h"

namespace troupe::pipeline {

/// A plan, with what it takes when every byte has been placed.
struct Fit {
  Plan plan;
  std::vector<memory::Footprint> memory;  ///< By device.
  double seconds = 0;                     ///< Predicted, for a request or a step.
  std::vector<double> busy_seconds;       ///< By device: the part of that in which it computes.

  /// The largest share of a device's capacity that it needs.
  double load() const;
  bool fits() const;

  /// Whether all devices together could hold the weights and what the optimizer needs, with the weights and
  /// their gradients there `copies` times.
  bool could_hold_its_state(int copies = 1) const;

  std::vector<DeviceMemory> needs() const;

  /// What the devices lack, in all.
  Bytes missing() const;

  /// The share of the time in which a device is predicted to wait.
  double bubble(int rank) const;

  /// One that fits beats one that does not. Then the faster wins, or else the one that comes closer.
  bool is_better_than(const Fit& other) const;
};

/// Of replicas.
Fit side_by_side(std::span<const Fit> fits);

/// No plan fits.
class PlanDoesNotFit : public DoesNotFit {
 public:
  PlanDoesNotFit(const std::string& message, const Fit& closest)
      : DoesNotFit(message, closest.needs()), closest_(std::make_shared<const Fit>(closest)) {}

  const Fit& closest() const { return *closest_; }

 private:
  std::shared_ptr<const Fit> closest_;
};

/// Says what `subject` needs and what the devices offer. `suggestions` continues "Add a device, raise a cap".
[[noreturn]] void refuse_as_too_large(const Fit& fit, std::string_view subject, std::string_view suggestions);

/// Chooses the cuts of a draft, and which stages recompute. Estimates propose, and real layouts decide.
class Fitter {
 public:
  using Measure = std::function<Fit(Plan)>;

  /// `search` outlives it. `size` counts the operations and actions of a layout: the larger it is, the fewer
  /// are tried.
  Fitter(const CutSearch& search, Plan draft, std::optional<Recomputation> recomputation, Measure measure,
         std::size_t size);

  /// What one micro-batch costs under the cuts that the estimates propose, unless they rule all out.
  std::optional<Costs> estimate() const;

  const Plan& draft() const { return draft_; }

  /// The sizes of the proposals that it has laid out.
  std::size_t work() const { return work_; }

  /// Lays out proposals until one fits. Gives that, or else the closest, if there was any.
  std::optional<Fit> propose();

  /// The cuts that come closest to fitting, which they may do after all.
  Fit tightest() const;

  /// Moves cuts and switches recomputation for as long as the layout gets better.
  Fit polish(Fit fit) const;

 private:
  using Stages = std::vector<CutSearch::Stage>;

  Fit measure(const Stages& stages) const;
  std::vector<double> estimated_bytes() const;
  bool share_out(const std::vector<double>& needs);
  bool squeeze(const std::vector<double>& needs);
  bool adopt(std::vector<CutSearch::Room> rooms);
  Fit improve(Fit fit, std::span<const Recomputation> recomputations) const;
  std::vector<std::vector<Plan::Stage>> neighbours(const Plan& plan, int distance,
                                                   std::span<const Recomputation> recomputations) const;

  const CutSearch& search_;
  Plan draft_;
  std::optional<Recomputation> recomputation_;  ///< If it is fixed.
  Measure measure_;
  std::size_t size_;
  std::size_t work_ = 0;
  std::vector<CutSearch::Room> rooms_;  ///< Their budgets shrink as layouts show what the estimates miss.
  std::optional<Stages> proposal_;
};

}  // namespace troupe::pipeline
