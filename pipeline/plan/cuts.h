#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "pipeline/compile/layout/plan.h"
#include "pipeline/plan/places.h"
#include "pipeline/schedule/costs.h"

namespace troupe::pipeline {

/// Divides the model's nodes into consecutive stages by dynamic programming. Time and memory are only
/// estimated here; a Fitter checks the result against a real layout.
class CutSearch {
 public:
  /// How many micro-batches a stage holds at one moment, by the pass that they wait for.
  struct Backlog {
    int input_gradients = 0;
    int weight_gradients = 0;
  };

  /// What a stage has to work with.
  struct Room {
    Speed speed;
    double budget_bytes = 0;
    std::array<Backlog, 3> backlogs;            ///< When most on its device wait for I, for W, and in all.
    Recomputation least = Recomputation::none;  ///< It does the least in this range with which it fits.
    Recomputation most = Recomputation::none;
    int rank = 0;
  };

  struct Stage {
    graph::Origin first_node = 0;
    Recomputation recomputation = Recomputation::none;
    double estimated_bytes = 0;
    StageCosts costs{0, 0, 0, 0, 0};  ///< Its times alone.
    double sent_bytes = 0;
  };

  struct Options {
    graph::Origin node_count = 0;
    std::vector<graph::Origin> required;      ///< Each of these starts a stage.
    double moment_count = 0;                  ///< Replicas hold a share each.
    Device device;                            ///< Whose workspace sizes stand for all.
    std::span<const graph::ModelNode> nodes;  ///< For their pins.
  };

  CutSearch(const Dataflow& flow, const Options& options);

  /// The least time for the slowest stage, its transfers included, within the budgets.
  std::optional<std::vector<Stage>> fastest(std::span<const Room> rooms) const;

  /// The least share of its budget for the fullest stage, which may be more than all of it. Throws
  /// Refusal if pins rule out every split.
  std::vector<Stage> tightest(std::span<const Room> rooms) const;

  /// Where a stage can start, in order, and then the end of the model.
  std::vector<graph::Origin> places() const;

  /// How long the busiest device computes for one micro-batch.
  double busiest_seconds(const Plan& plan) const;

  bool keeps_pins(const Plan& plan) const;

  const std::vector<graph::Origin>& required() const { return required_; }

 private:
  /// A buffer or a tensor of state, as groups share it.
  struct Value {
    double bytes = 0;
    int home = -1;  ///< The group that computes it; -1 for an input or state.
    bool is_state = false;
    bool is_cheap = false;
  };

  /// The nodes from one possible cut to the next.
  struct Group {
    graph::Origin first_node = 0;
    bool starts_stage = false;
    std::optional<int> pinned_rank;
    std::array<Cost, 3> costs;  ///< By Phase.
    Cost cheap_cost;            ///< Part of the forward pass.
    std::vector<int> reads;
    std::vector<int> saves;      ///< What its backward pass reads of the forward pass.
    std::vector<int> keeps;      ///< What its weight gradients read.
    std::vector<int> last_uses;  ///< What earlier groups compute, and no later one reads.
    double passed_on_bytes = 0;
    double workspace_bytes = 0;
    double operand_bytes = 0;  ///< Of its largest operation.
  };

  class Range;
  struct LeastTime;
  struct LeastMemory;

  void add_operations(const Dataflow& flow, const Options& options);
  void note_last_readers(const std::vector<int>& last_readers);

  template <class Goal>
  std::vector<int> earliest_starts(std::span<const Room> rooms, double bound) const;

  template <class Goal>
  std::optional<std::vector<Stage>> solve(std::span<const Room> rooms, double bound) const;

  template <class Goal>
  std::optional<std::vector<Stage>> optimize(std::span<const Room> rooms) const;

  std::vector<Value> values_;
  std::vector<Group> groups_;
  std::vector<graph::Origin> required_;
  graph::Origin node_count_;
  bool trains_;
};

}  // namespace troupe::pipeline
