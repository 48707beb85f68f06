#pragma once

#include <cstddef>
#include <cstdint>

// Far above real use. They keep a damaged or hostile file from taking unbounded time or memory.
namespace troupe::graph::importer {

inline constexpr std::int64_t opset_max = 29;

/// With local functions expanded, and loops unrolled.
inline constexpr std::size_t nodes_max = 1'000'000;

/// Of local functions and branches within one another.
inline constexpr int nesting_max = 32;

inline constexpr std::int64_t rank_max = 16;

/// Of a recurrent operator or a loop, which is unrolled.
inline constexpr std::int64_t time_steps_max = 100'000;

/// Of an axis that a formula pads, resizes or slides a window over.
inline constexpr std::int64_t extent_max = std::int64_t{1} << 30;

}  // namespace troupe::graph::importer
