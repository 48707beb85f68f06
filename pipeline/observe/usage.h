#pragma once

#include "pipeline/runtime/stage/recording.h"

namespace troupe::pipeline {

/// What a device holds from one time to the next.
struct Level {
  std::chrono::steady_clock::time_point time;
  memory::Footprint held;
};

/// By device, the memory that is in use as these spans of one plan go by: the state, and each block from the
/// first span that touches it to the last. An arena is reserved whole, so this can be less than is allocated.
std::vector<std::vector<Level>> memory_in_use(std::span<const Span* const> spans);

}  // namespace troupe::pipeline
