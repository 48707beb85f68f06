#pragma once

#include "pipeline/compile/layout/compiler.h"
#include "pipeline/plan/training.h"

namespace troupe::pipeline {

/// A training step in a certain number of micro-batches, ready to be laid out under any plan.
class StepLayout {
 public:
  /// Beyond this share of a device, `measure` spares itself the finer layout.
  static constexpr double load_within_reach = 1.6;

  /// `choices` outlives it. Throws UnprovedSplit if such micro-batches might change the loss.
  StepLayout(const Objective& objective, const Examples& examples, const Examples* evaluation,
             const TrainingChoices& choices, std::int64_t count);

  int count() const { return static_cast<int>(rows_.size()); }

  /// That of the largest micro-batch.
  const Dataflow& flow() const { return flows_.rbegin()->second; }

  /// The operations and actions that laying out a plan with this schedule goes through.
  std::size_t size(const Schedule& schedule) const;

  TrainingPlan lay_out(const Plan& plan) const;

  /// Quicker. It may overstate the memory, but a plan that fits here fits there.
  Fit measure(const Plan& plan) const;

 private:
  using FlowsByRows = std::map<std::int64_t, Dataflow>;

  /// When replicas exchange their gradients.
  enum class Exchange : std::uint8_t { after_passes, in_buckets };

  TrainingPlan lay_out(Plan plan, Granularity granularity, Exchange exchange = Exchange::after_passes) const;

  const TrainingChoices& choices_;
  std::vector<std::int64_t> rows_;
  FlowsByRows flows_;
  std::vector<std::vector<std::int64_t>> evaluation_rows_;
  FlowsByRows evaluation_flows_;
  std::shared_ptr<const BatchLoss> step_loss_;
  std::shared_ptr<const BatchLoss> evaluation_loss_;
};

}  // namespace troupe::pipeline
