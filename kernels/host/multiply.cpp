#include "kernels/host/multiply.h"

#include <algorithm>

namespace troupe::kernels::host {
namespace {

/// All but the right operand, for some rows of a block.
PackedProduct rows_of(const Product& block, std::int64_t row, std::int64_t rows) {
  return {.rows = rows,
          .columns = block.columns,
          .depth = block.depth,
          .left = floats(block.left.from(row, 0).data),
          .left_stride = block.left.row_stride,
          .start = block.addend.data != nullptr ? floats(block.addend.from(row, 0).data) : nullptr,
          .start_stride = block.addend.row_stride,
          .output = floats(block.output.from(row, 0).data),
          .output_stride = block.output.row_stride};
}

/// Where a left operand that has no rows of floats is copied to.
struct LeftCopy {
  float* rows = nullptr;
  bool is_whole = false;  ///< Otherwise each band replaces the one before.

  LeftCopy from(std::int64_t row, std::int64_t depth) const {
    return is_whole ? LeftCopy{rows + row * band_stride(depth), true} : *this;
  }
};

/// The right operand is one block, and the addend has rows of floats.
void multiply_bands(const Vectors& vectors, const Product& block, const float* panels, Lookahead& ahead,
                    LeftCopy copy) {
  const bool is_in_place = block.left.has_float_rows();
  const std::int64_t height = is_in_place ? block.rows : even_part(block.rows, band_rows, tile_rows);
  for (std::int64_t row = 0; row < block.rows; row += height) {
    PackedProduct product = rows_of(block, row, std::min(height, block.rows - row));
    product.panels = panels;
    if (!is_in_place) {
      const std::int64_t end = row + product.rows;
      product.left_stride = band_stride(block.depth);
      float* const band = copy.from(row, block.depth).rows;
      product.left = band;
      product.next_left =
          lookahead_of(block.left.from(end, 0), {std::min(height, block.rows - end), block.depth});
      unpack(vectors, block.left.from(row, 0), product.rows, block.depth, band, product.left_stride);
    }
    vectors.multiply(product, ahead);
  }
}

/// Shares the rows with a spare thread, if there is one. It reads the same panels, so it needs no memory.
void multiply_by_panels(const Vectors& vectors, const Product& block, const float* panels, Lookahead& ahead,
                        LeftCopy copy) {
  const bool is_shared = block.spare_thread != nullptr && block.spare_thread->is_free() &&
                         block.rows > 2 * band_rows && (block.left.has_float_rows() || copy.is_whole);
  if (!is_shared) return multiply_bands(vectors, block, panels, ahead, copy);
  block.spare_thread->share(
      divide_up(block.rows, tile_rows), [&](std::int64_t first, std::int64_t end, bool is_spare) {
        const std::int64_t row = first * tile_rows;
        Lookahead nothing;
        multiply_bands(vectors, part_of(block, row, 0, end * tile_rows - row, block.columns), panels,
                       is_spare ? nothing : ahead, copy.from(row, block.depth));
      });
}

void multiply_block(const Vectors& vectors, Product block, Lookahead ahead, float* panels, LeftCopy copy) {
  if (block.packed.packing != nullptr) {
    const std::int64_t rest = block.columns % vectors.tile_columns;
    const std::int64_t whole = block.columns - rest;
    if (whole > 0)
      multiply_by_panels(vectors, part_of(block, 0, 0, block.rows, whole), block.packed.data(), ahead, copy);
    if (rest == 0) return;
    block = part_of(block, 0, whole, block.rows, rest);
    block.right = float_rows(block.packed.data(), rest);
  }
  pack_panels(vectors, block.right, {block.depth, block.columns}, panels);
  multiply_by_panels(vectors, block, panels, ahead, copy);
}

Lookahead first_block_of(const Product& product, BlockSize block) {
  const BlockSize size{std::min(block.depth, product.depth), std::min(block.columns, product.columns)};
  if (product.packed.packing == nullptr) return lookahead_of(product.right, size);
  return Lookahead::of_run(product.packed.data(), size.floats());
}

/// Takes a product that is one block deep across its columns. The first block copies the left operand for
/// all.
void multiply_across(const Vectors& vectors, Product product, const Product& next, BlockSize block,
                     float* scratch) {
  const std::int64_t columns_to_pack =
      product.packed.packing != nullptr ? tile_columns_max : std::min(block.columns, product.columns);
  const LeftCopy copy{scratch + panel_floats({product.depth, columns_to_pack}),
                      product.columns > block.columns};
  while (product.columns > block.columns) {
    const Product first = part_of(product, 0, 0, product.rows, block.columns);
    product = part_of(product, 0, block.columns, product.rows, product.columns);
    multiply_block(vectors, first, first_block_of(product, block), scratch, copy);
    if (!product.left.has_float_rows()) product.left = float_rows(copy.rows, band_stride(product.depth));
  }
  multiply_block(vectors, product, first_block_of(next, block), scratch, copy);
}

/// Does most of the columns, and returns how many.
std::int64_t multiply_thin(const Vectors& vectors, const Product& thin, std::int64_t block_depth,
                           float* scratch) {
  PackedProduct product = rows_of(thin, 0, thin.rows);
  product.columns -= product.columns % lanes_max;
  const float* right = floats(thin.right.data);
  if (thin.right.column_stride == 1) {
    vectors.multiply_by_rows(product, block_depth, right, thin.right.row_stride, scratch);
  } else {
    vectors.multiply_by_columns(product, block_depth, right, thin.right.column_stride);
  }
  return product.columns;
}

}  // namespace

Product part_of(const Product& whole, std::int64_t row, std::int64_t column, std::int64_t rows,
                std::int64_t columns) {
  return {.left = whole.left.from(row, 0),
          .right = whole.right.from(0, column),
          .addend = whole.addend.data != nullptr ? whole.addend.from(row, column) : Matrix{},
          .output = whole.output.from(row, column),
          .rows = std::min(rows, whole.rows - row),
          .columns = std::min(columns, whole.columns - column),
          .depth = whole.depth,
          .packed = whole.packed.from(0, column),
          .spare_thread = whole.spare_thread};
}

bool is_thin(const Product& product) {
  const Matrix& right = product.right;
  return product.rows <= thin_rows_max && product.left.has_float_rows() &&
         right.element == ElementType::float32 &&
         (right.column_stride == 1 || (right.row_stride == 1 && product.depth % 4 == 0));
}

void multiply_through(const Vectors& vectors, Product product, const Product& next, BlockSize block,
                      float* scratch) {
  if (product.addend.data != nullptr && !product.addend.has_float_rows()) {
    unpack(vectors, product.addend, product.rows, product.columns, floats(product.output.data),
           product.output.row_stride);
    product.addend = product.output;
  }
  if (product.packed.packing == nullptr && is_thin(product)) {
    const std::int64_t done = multiply_thin(vectors, product, block.depth, scratch);
    if (done == product.columns) return;
    product = part_of(product, 0, done, product.rows, product.columns);
  }
  while (product.depth > block.depth) {
    Product first = product;
    first.depth = block.depth;
    product.left = product.left.from(0, block.depth);
    product.right = product.right.from(block.depth, 0);
    product.packed = product.packed.from(block.depth, 0);
    product.addend = product.output;
    product.depth -= block.depth;
    multiply_across(vectors, first, product, block, scratch);
  }
  multiply_across(vectors, product, next, block, scratch);
}

}  // namespace troupe::kernels::host
