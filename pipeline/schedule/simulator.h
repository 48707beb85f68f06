#pragma once

#include <vector>

#include "pipeline/schedule/costs.h"
#include "pipeline/schedule/schedule.h"

namespace troupe::pipeline {

struct TimedAction {
  Action action;
  double start = 0;
  double end = 0;
};

struct Timeline {
  std::vector<std::vector<TimedAction>> actions;  ///< By rank, as in the schedule.
  std::vector<double> peak_activations;           ///< By rank.
  double makespan = 0;                            ///< From the first start to the last end.
  double span = 0;         ///< The longest such time on one rank: the period of steps with no barrier.
  double bubble_rate = 0;  ///< The share of the span that the average rank spends idle.
};

/// Starts each action as soon as its rank is free and its input has arrived. Refuses what `verify` refuses.
Timeline simulate(const Schedule& schedule, const Costs& costs);

/// All actions in one sequence that extends each rank's order and every dependency, also where costs are
/// zero: by simulated start, then by start under unit costs, then by rank.
std::vector<Action> global_order(const Schedule& schedule, const Costs& costs);

}  // namespace troupe::pipeline
