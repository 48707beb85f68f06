#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "base/shapes.h"

// What the tiles of a matrix product work on. A tile is a few rows of the output by one panel's columns, and
// keeps its sums in registers.
namespace troupe::kernels::host {

inline constexpr std::int64_t tile_rows = 6;

/// With no more rows, a product does not use its right operand often enough to be worth packing it.
inline constexpr std::int64_t thin_rows_max = 4;

/// A deeper product is made in parts, whose sums are added in ascending order.
inline constexpr std::int64_t block_depth_max = 256;

/// No instruction set has wider tiles, and the width of each divides this.
inline constexpr std::int64_t tile_columns_max = 64;

/// Memory that will soon be needed, for the tiles to prefetch while they compute: evenly spaced runs of
/// bytes.
struct Lookahead {
  static constexpr std::int64_t line_bytes = 64;

  const std::byte* run = nullptr;
  std::int64_t run_bytes = 0;
  std::int64_t run_stride = 0;
  std::int64_t runs = 0;
  std::int64_t step = line_bytes;  ///< From one line of a run to the next.
  std::int64_t done = 0;           ///< Of the present run.

  static Lookahead of_rows(const float* first, std::int64_t stride, std::int64_t rows, std::int64_t columns) {
    constexpr std::int64_t width = sizeof(float);
    return {reinterpret_cast<const std::byte*>(first), columns * width, stride * width, rows};
  }

  /// Goes through stretches of it side by side, since main memory delivers several faster than one. An odd
  /// number of them fall in different sets of the cache.
  static Lookahead of_run(const float* first, std::int64_t count) {
    constexpr std::int64_t stretches = 5;
    const std::int64_t lines = count * std::int64_t{sizeof(float)} / line_bytes / stretches;
    if (lines == 0) return {};
    return {.run = reinterpret_cast<const std::byte*>(first),
            .run_bytes = stretches * lines * line_bytes,
            .run_stride = line_bytes,
            .runs = lines,
            .step = lines * line_bytes};
  }

  std::int64_t lines() const { return runs * divide_up(run_bytes, step); }

  void prefetch_lines(std::int64_t count) {
    for (; runs > 0 && count > 0; --count) {
      __builtin_prefetch(run + done, 0, 2);
      done += step;
      if (done < run_bytes) continue;
      done = 0;
      if (--runs > 0) run += run_stride;
    }
  }
};

/// What the last part of the depth does to the sums, in this order. Each is optional.
struct Finish {
  const float* row_bias = nullptr;
  const float* addend = nullptr;  ///< Lies as the output does.
  bool rectifies = false;
};

/// output = finish(start + left * right). Each sum is made in ascending order, from zero.
struct PackedProduct {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t depth = 0;
  const float* left = nullptr;
  std::int64_t left_stride = 0;
  const float* panels = nullptr;  ///< The right operand, as [panel][depth][Vectors::tile_columns].
  const float* start = nullptr;   ///< Optional.
  std::int64_t start_stride = 0;
  float* output = nullptr;
  std::int64_t output_stride = 0;
  Finish finish;

  /// If the left operand is a copy, and so in the cache: the source of the next one, to prefetch in its
  /// place.
  std::optional<Lookahead> next_left;
};

}  // namespace troupe::kernels::host
