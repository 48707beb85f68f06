#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "troupe/error.h"

namespace troupe {

/// What the planner has chosen, and what it predicts.
struct PlanSummary {
  std::vector<std::string> first_nodes;  ///< By stage. It is empty for a stage that has none.
  int micro_batches = 1;
  std::vector<DeviceMemory> devices;
  double seconds = 0;             ///< Of a request or a step.
  std::int64_t cache_tokens = 0;  ///< In generation, how many the pages hold.

  std::string text;   ///< For people: what is trained, the stages, and each device's memory.
  std::string notes;  ///< Likewise, on the measurements that it was given. It is empty or ends a line.
};

}  // namespace troupe
