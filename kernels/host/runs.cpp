#include "kernels/host/runs.h"

namespace troupe::kernels::host {

void unpack(const Vectors& vectors, const Matrix& matrix, std::int64_t rows, std::int64_t columns, float* to,
            std::int64_t to_stride) {
  if (matrix.row_stride != 1 || matrix.column_stride == 0 || matrix.column_stride == 1 || rows < 4) {
    for (std::int64_t row = 0; row < rows; ++row) {
      vectors.widen(matrix.element, matrix.from(row, 0).data, matrix.column_stride, columns,
                    to + row * to_stride);
    }
  } else if (matrix.element == ElementType::float32) {
    vectors.transpose(floats(matrix.data), matrix.column_stride, columns, rows, to, to_stride);
  } else {
    constexpr std::int64_t width = 4;
    constexpr std::int64_t height = run_length / width;
    float widened[run_length];
    for (std::int64_t row = 0; row < rows; row += height) {
      for (std::int64_t column = 0; column < columns; column += width) {
        const std::int64_t length = std::min(height, rows - row);
        const std::int64_t count = std::min(width, columns - column);
        for (std::int64_t i = 0; i < count; ++i) {
          vectors.widen(matrix.element, matrix.from(row, column + i).data, 1, length, widened + i * height);
        }
        vectors.transpose(widened, height, count, length, to + row * to_stride + column, to_stride);
      }
    }
  }
}

}  // namespace troupe::kernels::host
