#pragma once

#include <algorithm>

#include "kernels/host/vectors.h"
#include "kernels/kernel.h"
#include "kernels/portable/walk.h"

// The vector loops see only runs of floats. These stand between them and tensors of any strides and type.
namespace troupe::kernels::host {

/// A few runs of this length fit on the stack and in the first cache.
inline constexpr std::int64_t run_length = 1024;

inline float* floats(std::byte* data) { return reinterpret_cast<float*>(data); }

inline std::byte* advance(std::byte* data, ElementType element, std::int64_t count) {
  return data + count * static_cast<std::int64_t>(byte_width(element));
}

/// Reads an operand in row-major order.
class Reader {
 public:
  explicit Reader(const Operand& operand)
      : element_(operand.element), walk_(operand.shape, {operand.strides}) {}

  /// Whether runs of `count` that start at its multiples need no buffer.
  bool is_direct(std::int64_t count) const { return is_plain() && walk_.size() % count == 0; }

  bool is_uniform() const { return walk_.rank() == 1 && walk_.stride(0) == 0; }

  /// Gives the elements where they lie, if they are a run of floats already, and otherwise in `buffer`.
  const float* read(const Vectors& vectors, std::byte* data, std::int64_t first, std::int64_t count,
                    float* buffer) const {
    std::int64_t left_in_row = walk_.size() - (walk_.rank() == 1 ? first : first % walk_.size());
    if (is_plain() && count <= left_in_row) return floats(data) + walk_(first)[0];
    for (std::int64_t done = 0; done < count; done += left_in_row, left_in_row = walk_.size()) {
      vectors.widen(element_, advance(data, element_, walk_(first + done)[0]), walk_.stride(0),
                    std::min(left_in_row, count - done), buffer + done);
    }
    return buffer;
  }

 private:
  bool is_plain() const { return element_ == ElementType::float32 && walk_.stride(0) == 1; }

  ElementType element_;
  portable::Walk<1> walk_;
};

/// Writes a dense output.
struct Writer {
  ElementType element;
  std::byte* data;

  /// Where to compute the run from `first`: in place if the output holds floats.
  float* place(std::int64_t first, float* buffer) const {
    return element == ElementType::float32 ? floats(data) + first : buffer;
  }

  void write(const Vectors& vectors, std::int64_t first, std::int64_t count, const float* values) const {
    vectors.narrow(element, values, count, advance(data, element, first));
  }
};

/// Two axes of a tensor.
struct Matrix {
  std::byte* data = nullptr;
  ElementType element = ElementType::float32;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;

  Matrix from(std::int64_t row, std::int64_t column) const {
    return {advance(data, element, row * row_stride + column * column_stride), element, row_stride,
            column_stride};
  }

  bool has_float_rows() const { return element == ElementType::float32 && column_stride == 1; }
};

inline Matrix float_rows(float* data, std::int64_t stride) {
  return {reinterpret_cast<std::byte*>(data), ElementType::float32, stride, 1};
}

/// Copies part of a matrix to rows of floats.
void unpack(const Vectors& vectors, const Matrix& matrix, std::int64_t rows, std::int64_t columns, float* to,
            std::int64_t to_stride);

constexpr BinaryFunction function_of(Reduction reduction) {
  switch (reduction) {
    case Reduction::sum: return BinaryFunction::add;
    case Reduction::product: return BinaryFunction::multiply;
    case Reduction::minimum: return BinaryFunction::minimum;
    default: return BinaryFunction::maximum;
  }
}

}  // namespace troupe::kernels::host
