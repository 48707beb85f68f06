#pragma once

#include <cstdint>

namespace troupe::kernels::portable {

/// Whether a thread takes one element at a time, or eight where it can. That changes the order of sums.
enum class Width : std::uint8_t { narrow, wide };

}  // namespace troupe::kernels::portable
