#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "pipeline/schedule/schedule.h"

namespace troupe::pipeline {

struct ScheduleSize {
  int ranks = 1;
  int micro_batches = 1;
  /// Stages for each rank; 0 for the kind's own number. Only the kinds that loop offer a choice.
  int chunks = 0;
};

/// The names that `generate_schedule` takes. `auto` needs costs, and is `search_schedule`.
std::span<const std::string_view> schedule_kinds();

/// In every kind, each stage runs each of its passes in ascending micro-batch order. Refuses an unknown kind,
/// and a size beyond the limits.
Schedule generate_schedule(std::string_view kind, const ScheduleSize& size);

/// The `rank_of_stage` of that kind, which does not depend on the number of micro-batches.
std::vector<int> place_stages(std::string_view kind, int ranks, int chunks = 0);

/// One schedule of each kind that places its stages in this way.
std::vector<Schedule> generate_for_placement(const std::vector<int>& rank_of_stage, int micro_batches);

/// Forwards alone, as a wavefront.
Schedule inference_schedule(std::vector<int> rank_of_stage, int micro_batches);

}  // namespace troupe::pipeline
