#pragma once

#include "kernels/portable/work.h"

namespace troupe::kernels::portable {

struct UnaryWork {
  static constexpr Form form = Form::items;
  static constexpr Types types = Types::all;

  UnaryFunction function;
  ElementType element;
  Walk<1> walk;

  template <class T>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    store(buffers.output, element, index,
          apply(function, load<T>(buffers.inputs[0], element, walk(index)[0])));
  }
};

struct BinaryWork {
  static constexpr Form form = Form::items;
  static constexpr Types types = Types::all;

  BinaryFunction function;
  ElementType element;
  Walk<2> walk;

  template <class T>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    const Offsets<2> offsets = walk(index);
    const T left = load<T>(buffers.inputs[0], element, offsets[0]);
    const T right = load<T>(buffers.inputs[1], element, offsets[1]);
    if (function >= BinaryFunction::equal) {
      at<std::uint8_t>(buffers.output, index) = compare(function, left, right);
    } else {
      store(buffers.output, element, index, apply(function, left, right));
    }
  }
};

struct SelectWork {
  static constexpr Form form = Form::items;
  static constexpr Types types = Types::none;

  ElementType element;
  Walk<3> walk;

  template <class>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    const Offsets<3> offsets = walk(index);
    const bool holds = at<std::uint8_t>(buffers.inputs[0], offsets[0]) != 0;
    store_bits(buffers.output, element, index,
               holds ? load_bits(buffers.inputs[1], element, offsets[1])
                     : load_bits(buffers.inputs[2], element, offsets[2]));
  }
};

struct CastWork {
  static constexpr Form form = Form::items;
  static constexpr Types types = Types::all;

  ElementType from;
  ElementType to;
  Walk<1> walk;

  template <class T>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    convert(buffers.output, to, index, load<T>(buffers.inputs[0], from, walk(index)[0]));
  }
};

struct IotaWork {
  static constexpr Form form = Form::items;
  static constexpr Types types = Types::none;

  ElementType element;

  template <class>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    convert(buffers.output, element, index, index);
  }
};

}  // namespace troupe::kernels::portable
