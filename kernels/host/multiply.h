#pragma once

#include "kernels/host/blocks.h"
#include "kernels/host/packing.h"
#include "memory/spare_thread.h"

// One thread's part of a matrix product. Every sum is made in the same order, whatever the strides and the
// other sizes.
namespace troupe::kernels::host {

/// A place in a right operand that was packed ahead.
struct PackedPlace {
  const Packing* packing = nullptr;  ///< Null if it was not.
  std::byte* matrix = nullptr;
  std::int64_t depth = 0;
  std::int64_t column = 0;

  PackedPlace from(std::int64_t down, std::int64_t across) const {
    return {packing, matrix, depth + down, column + across};
  }

  float* data() const { return floats(matrix) + packing->offset_of(depth, column); }
};

/// output [rows, columns] = addend + left [rows, depth] * right [depth, columns]
struct Product {
  Matrix left;
  Matrix right;
  Matrix addend;  ///< Absent if its data is null. It may be the output.
  Matrix output;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t depth = 0;
  PackedPlace packed;
  memory::SpareThread* spare_thread = nullptr;  ///< Optional.
};

/// A left operand is read where it lies if it has rows of floats, and otherwise copied, so many rows at a
/// time.
constexpr std::int64_t band_rows = 8 * tile_rows;

/// The extra line spreads a band's rows over the sets of the cache.
constexpr std::int64_t band_stride(std::int64_t depth) { return round_up(depth, 16) + 16; }

/// At most `rows` by `columns` of a product, from a given place on.
Product part_of(const Product& whole, std::int64_t row, std::int64_t column, std::int64_t rows,
                std::int64_t columns);

/// Whether the right operand is read where it lies, by its rows or by its columns.
bool is_thin(const Product& product);

constexpr std::int64_t panel_floats(BlockSize block) {
  return block.depth * round_up(block.columns, tile_columns_max);
}

/// Enough for a product that is one block wide, however the operands lie.
constexpr std::int64_t scratch_floats_max(BlockSize block) {
  return panel_floats(block) + band_rows * band_stride(block.depth);
}

/// Multiplies a block at a time, and prefetches the start of `next`. `scratch` holds a block's panels, and
/// then a band if the left operand is copied, or all its rows if the product is wider than a block.
void multiply_through(const Vectors& vectors, Product product, const Product& next, BlockSize block,
                      float* scratch);

}  // namespace troupe::kernels::host
