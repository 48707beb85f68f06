#pragma once

#include <vector>

#include "pipeline/schedule/schedule.h"

namespace troupe::pipeline {

/// What one micro-batch costs one stage. Times share any one unit, and sizes any other.
struct StageCosts {
  double forward = 1;
  double input_gradient = 1;
  double weight_gradient = 1;
  double activations = 1;       ///< Held from the start of F to the end of I.
  double kept_for_weights = 1;  ///< Held from then to the end of W.

  double time_of(Pass pass) const;
  /// How much more is held after the pass than before it.
  double growth_of(Pass pass) const;
};

struct Costs {
  std::vector<StageCosts> stages;
  double hop = 0;  ///< Added to each dependency between ranks.
};

/// Whether `held` is within `limit`, but for the rounding of sums.
inline bool fits(double held, double limit) { return held <= limit * (1 + 1e-9); }

/// Refuses costs for another number of stages, and any that is negative or absurdly large.
void check_costs(const Costs& costs, int stage_count);

/// Gives every rank the costs `of_rank`, divided evenly among its stages.
Costs even_costs(const std::vector<int>& rank_of_stage, const StageCosts& of_rank = {}, double hop = 0);

}  // namespace troupe::pipeline
