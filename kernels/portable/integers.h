#pragma once

#include "kernels/portable/work.h"

// The steps of an IntegerMatMul.
namespace troupe::kernels::portable {

TROUPE_HOST_DEVICE inline std::uint32_t code_at(std::byte* data, ElementType element, std::int64_t index) {
  return static_cast<std::uint32_t>(load<std::int64_t>(data, element, index));
}

/// Less 128 if it is unsigned, which changes no difference of two codes.
TROUPE_HOST_DEVICE inline std::uint32_t signed_code_at(std::byte* data, ElementType element,
                                                       std::int64_t index) {
  return code_at(data, element, index) - (element == ElementType::uint8 ? 128 : 0);
}

struct IntegerProductWork {
  static constexpr Form form = Form::items;
  static constexpr Types types = Types::none;

  ElementType elements[2];
  Walk<4> walk;        ///< The left's row, the right's column and the zero points.
  Offsets<2> strides;  ///< Along the row and the column.
  std::int64_t depth;

  template <class>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    const Offsets<4> offsets = walk(index);
    const auto steps = [&](int side, std::int64_t i) {
      return code_at(buffers.inputs[side], elements[side], offsets[side] + i * strides[side]) -
             code_at(buffers.inputs[2 + side], elements[side], offsets[2 + side]);
    };
    std::uint32_t total = 0;
    for (std::int64_t i = 0; i < depth; ++i) total += steps(0, i) * steps(1, i);
    at<std::uint32_t>(buffers.output, index) = total;
  }
};

/// An item is four codes.
struct SignedLinesWork {
  static constexpr Form form = Form::items;
  static constexpr Types types = Types::none;

  ElementType element;
  Walk<1> matrices;
  Offsets<2> strides;
  Offsets<2> sizes;
  Offsets<2> padded_sizes;

  template <class>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    std::int64_t matrix = index;
    const std::int64_t first = 4 * peel(matrix, padded_sizes[1] / 4);
    const std::int64_t line = peel(matrix, padded_sizes[0]);
    const std::int64_t start = matrices(matrix)[0] + line * strides[0];
    std::uint32_t word = 0;
    for (int i = 0; i < 4 && first + i < sizes[1] && line <= sizes[0]; ++i) {
      const std::uint32_t code =
          line == sizes[0] ? 1 : signed_code_at(buffers.inputs[0], element, start + (first + i) * strides[1]);
      word |= (code & 0xffU) << 8 * i;
    }
    at<std::uint32_t>(buffers.output, index) = word;
  }
};

struct CorrectionWork {
  static constexpr Form form = Form::items;
  static constexpr Types types = Types::none;

  ElementType elements[2];
  Walk<5>
      walk;  ///< The product, the sums of the left's rows and of the right's columns, and the zero points.
  Offsets<2> first_sums;
  std::uint32_t depth;

  template <class>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    const Offsets<5> offsets = walk(index);
    const auto sum_at = [&](std::int64_t place) { return at<std::uint32_t>(buffers.inputs[0], place); };
    const std::uint32_t left_zero = signed_code_at(buffers.inputs[1], elements[0], offsets[3]);
    const std::uint32_t right_zero = signed_code_at(buffers.inputs[2], elements[1], offsets[4]);
    at<std::uint32_t>(buffers.output, index) =
        sum_at(offsets[0]) - left_zero * sum_at(first_sums[1] + offsets[2]) -
        right_zero * (sum_at(first_sums[0] + offsets[1]) - depth * left_zero);
  }
};

}  // namespace troupe::kernels::portable
