#pragma once

#include <vector>

#include "pipeline/schedule/costs.h"
#include "pipeline/schedule/schedule.h"

namespace troupe::pipeline {

/// The name of the schedules that `search_schedule` makes.
inline constexpr const char* searched_kind = "auto";

/// Searches for the schedule of least span whose activations stay within each rank's limit, which may be
/// infinite. The same arguments give the same schedule, and passes run in ascending micro-batch order.
/// Refuses a limit that cannot hold one micro-batch.
Schedule search_schedule(const std::vector<int>& rank_of_stage, int micro_batches, const Costs& costs,
                         const std::vector<double>& activation_limits);

}  // namespace troupe::pipeline
