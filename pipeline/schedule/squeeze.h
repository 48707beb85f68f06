#pragma once

#include <limits>
#include <vector>

#include "pipeline/schedule/costs.h"
#include "pipeline/schedule/schedule.h"

namespace troupe::pipeline {

/// Whether a rank leaves a short gap open, or fills it and so delays the action that it waits for.
struct Patience {
  /// Gaps shorter than this share of the filler's time stay open...
  double gap_share = 0;
  /// ...unless the rank's span would then be certain to pass this.
  double span_max = std::numeric_limits<double>::infinity();
  /// Never delays the last micro-batch, since nothing can make up for that.
  bool spares_last = false;
};

/// Plays a schedule, and wherever a rank would wait, pulls one of its later actions ahead. No action is
/// pulled ahead if the ones that it passes would then lack memory, so the result neither deadlocks nor passes
/// a limit.
///
/// `pattern` must be valid, within the limits and in ascending micro-batch order.
Schedule squeeze(const Schedule& pattern, const Costs& costs, const std::vector<double>& activation_limits,
                 const Patience& patience = {});

}  // namespace troupe::pipeline
