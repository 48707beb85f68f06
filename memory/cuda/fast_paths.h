#pragma once

#include <cstdlib>
#include <string_view>

namespace troupe::memory::cuda {

/// False under TROUPE_GPU_FAST_PATHS=0, which leaves out graphs, epilogues, fused attention and wide
/// accesses. Plans do not depend on it.
inline bool uses_fast_paths() {
  const char* setting = std::getenv("TROUPE_GPU_FAST_PATHS");
  return setting == nullptr || std::string_view{setting} != "0";
}

}  // namespace troupe::memory::cuda
