#pragma once

#include "pipeline/compile/layout/global_order.h"

namespace troupe::pipeline {

/// How long a step takes once steps follow each other without a pause.
struct StepEstimate {
  double seconds = 0;
  std::vector<double> busy_seconds;  ///< By device.
};

/// Plays the global order through, with each device's tasks in one queue and its transfers in another.
StepEstimate step_estimate(const GlobalOrder& global_order, const Plan& plan);

}  // namespace troupe::pipeline
