#pragma once

#include "kernels/portable/work.h"

namespace troupe::kernels::portable {

/// The code at `place` within a byte that holds codes of `bits` each.
TROUPE_HOST_DEVICE inline int code_in(std::uint8_t byte, int place, int bits, bool is_signed) {
  const int sign = is_signed ? 1 << (bits - 1) : 0;
  return (((byte >> (place * bits)) & ((1 << bits) - 1)) ^ sign) - sign;
}

struct DequantizeWork {
  static constexpr Form form = Form::items;
  static constexpr Types types = Types::single;

  explicit DequantizeWork(const Dequantize& primitive, const std::vector<Operand>& inputs,
                          const Operand& output)
      : kind(primitive),
        element(output.element),
        is_signed(inputs[0].element == ElementType::int8),
        walk(output.shape,
             {with_axis(inputs[0].strides, std::ssize(output.shape) - 1, 0),
              with_axis(inputs[1].strides, kind.axis, 0), with_axis(inputs[2].strides, kind.axis, 0)}),
        strides{{inputs[0].strides.back(), inputs[1].strides[kind.axis], inputs[2].strides[kind.axis]}},
        columns(output.shape.back()),
        axis_size(output.shape[kind.axis]),
        axis_stride(output.strides[kind.axis]) {}

  /// Where the byte, the scale and the zero point of an element lie.
  TROUPE_HOST_DEVICE Offsets<3> locate(std::int64_t index) const {
    const Offsets<3> offsets = walk(index);
    const std::int64_t block = index / axis_stride % axis_size / kind.block;
    return {{offsets[0] + index % columns / kind.packing * strides[0], offsets[1] + block * strides[1],
             offsets[2] + block * strides[2]}};
  }

  template <class T>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    const Offsets<3> offsets = locate(index);
    const int code = code_in(at<std::uint8_t>(buffers.inputs[0], offsets[0]),
                             static_cast<int>(index % columns % kind.packing), 8 / kind.packing, is_signed);
    const T steps = static_cast<T>(code) - load<T>(buffers.inputs[2], element, offsets[2]);
    store(buffers.output, element, index, steps * load<T>(buffers.inputs[1], element, offsets[1]));
  }

  Dequantize kind;
  ElementType element;
  bool is_signed;
  Walk<3> walk;        ///< The codes, standing still along the last axis, and the others along the blocks',
  Offsets<3> strides;  ///< and the steps along those.
  std::int64_t columns;
  std::int64_t axis_size;
  std::int64_t axis_stride;
};

}  // namespace troupe::kernels::portable
