#include "kernels/host/blocks.h"

#include <algorithm>

namespace troupe::kernels::host {

BlockSize BlockSize::of(std::int64_t depth, std::int64_t columns) {
  const std::int64_t part = even_part(depth, block_depth_max, 16);
  const std::int64_t affordable = block_floats_max / part / tile_columns_max * tile_columns_max;
  return {part, even_part(columns, std::min(affordable, block_columns_max), tile_columns_max)};
}

void pack_panels(const Vectors& vectors, const Matrix& right, BlockSize size, float* panels) {
  const std::int64_t width = vectors.tile_columns;
  if (right.has_float_rows())
    return vectors.deal_rows(floats(right.data), right.row_stride, size.depth, size.columns, panels);
  if (right.column_stride == 1) {
    alignas(64) float widened[block_columns_max];
    for (std::int64_t row = 0; row < size.depth; ++row) {
      vectors.widen(right.element, right.from(row, 0).data, 1, size.columns, widened);
      vectors.deal(widened, size.columns, panels + row * width, size.depth * width);
    }
    return;
  }
  for (std::int64_t column = 0; column < size.columns; column += width) {
    float* panel = panels + column * size.depth;
    const std::int64_t columns = std::min(width, size.columns - column);
    if (columns < width) std::fill_n(panel, size.depth * width, 0.0F);
    unpack(vectors, right.from(0, column), size.depth, columns, panel, width);
  }
}

Lookahead lookahead_of(const Matrix& matrix, BlockSize size) {
  const bool by_rows = matrix.column_stride == 1;
  if (size.floats() <= 0 || (!by_rows && matrix.row_stride != 1)) return {};
  const auto width = static_cast<std::int64_t>(byte_width(matrix.element));
  return {.run = matrix.data,
          .run_bytes = (by_rows ? size.columns : size.depth) * width,
          .run_stride = (by_rows ? matrix.row_stride : matrix.column_stride) * width,
          .runs = by_rows ? size.depth : size.columns};
}

}  // namespace troupe::kernels::host
