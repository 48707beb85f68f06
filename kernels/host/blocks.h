#pragma once

#include <cstdint>

#include "kernels/host/runs.h"

// A block of a product's right operand is packed into panels once, and stays in the second cache while all
// the rows of the left operand pass by it. The next block is prefetched meanwhile.
namespace troupe::kernels::host {

inline constexpr std::int64_t block_columns_max = run_length;
inline constexpr std::int64_t block_floats_max = std::int64_t{64} * 1024;

constexpr std::int64_t round_up(std::int64_t amount, std::int64_t unit) {
  return divide_up(amount, unit) * unit;
}

/// The size of the fewest even parts that are at most `limit`, itself a multiple of `unit`.
constexpr std::int64_t even_part(std::int64_t whole, std::int64_t limit, std::int64_t unit) {
  return round_up(divide_up(whole, divide_up(whole, limit)), unit);
}

struct BlockSize {
  std::int64_t depth = 0;  ///< Decides the order of the sums, so it follows from the whole depth alone.
  std::int64_t columns = 0;

  static BlockSize of(std::int64_t depth, std::int64_t columns);

  std::int64_t floats() const { return depth * columns; }
};

void pack_panels(const Vectors& vectors, const Matrix& right, BlockSize size, float* panels);

/// It is empty unless the matrix lies by rows or by columns.
Lookahead lookahead_of(const Matrix& matrix, BlockSize size);

}  // namespace troupe::kernels::host
