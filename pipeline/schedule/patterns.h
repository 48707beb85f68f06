#pragma once

#include <optional>
#include <vector>

#include "pipeline/schedule/costs.h"
#include "pipeline/schedule/schedule.h"

namespace troupe::pipeline {

/// The arguments of `search_schedule`.
struct SearchProblem {
  std::vector<int> rank_of_stage;
  int micro_batches = 0;
  Costs costs;
  std::vector<double> activation_limits;  ///< By rank.

  /// The sum of `value(stage)` over each rank's stages.
  template <class Value>
  std::vector<double> sum_by_rank(const Value& value) const {
    std::vector<double> sums(activation_limits.size());
    for (int stage = 0; stage < std::ssize(rank_of_stage); ++stage)
      sums[rank_of_stage[stage]] += value(stage);
    return sums;
  }

  bool admits(const std::vector<double>& held_by_rank) const;
};

/// Forwards and input gradients, for micro-batches that enter at a steady pace: as deep as it takes to keep
/// the ranks busy, or as memory allows. Each limit must hold one micro-batch.
std::vector<Schedule> wavefronts(const SearchProblem& problem);

/// The forwards and input gradients of `skeleton`, with each weight gradient as late as memory allows.
/// Nothing if that order cannot fit.
std::optional<Schedule> with_late_weight_gradients(const Schedule& skeleton, const SearchProblem& problem);

}  // namespace troupe::pipeline
