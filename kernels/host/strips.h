#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/primitives.h"

// What the vector loops of a QuantizedMatMul work on.
namespace troupe::kernels::host {

/// One group of a left operand's row, as int8.
struct RoundedGroup {
  /// Beside codes that are packed in twos, the even places come first and then the odd ones.
  std::int8_t codes[QuantizedMatMul::group];
  float scale;
  float sum;  ///< Of the codes, for the zero points.
};

/// Some columns of the weights, through the whole depth, and the sums that their products are added to.
struct WeightStrip {
  static constexpr std::int64_t columns = 64;

  /// How far ahead of its reading the codes are prefetched, at least.
  static constexpr std::int64_t lead_bytes = 4096;

  const std::byte* codes = nullptr;  ///< Unsigned. Each column's lie as in the file.
  std::int64_t code_stride = 0;
  int packing = 2;
  std::int64_t groups = 0;
  std::int64_t groups_in_block = 1;

  const float* scales = nullptr;       ///< [block][columns]
  const float* zero_points = nullptr;  ///< Likewise, with `zero_stride` between blocks.
  std::int64_t zero_stride = 0;
  const std::byte* next_scales = nullptr;  ///< As they are stored, to be prefetched.

  std::int64_t rows = 0;
  float* sums = nullptr;  ///< [rows][columns]
};

}  // namespace troupe::kernels::host
