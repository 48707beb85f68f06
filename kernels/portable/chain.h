#pragma once

#include "kernels/portable/dequantize.h"
#include "kernels/portable/work.h"

namespace troupe::kernels::portable {

/// In octets it also serves each call that could be a link, as a chain of one.
struct ChainWork {
  static constexpr Form form = Form::items;
  static constexpr Types types = Types::single;
  static constexpr bool widens = true;

  Chain::Link links[Chain::links_max];
  int link_count;
  Inputs inputs;

  template <class T, int Size = 1>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    const Offsets<Inputs::count_max> starts = inputs.walk(index * Size);
    const auto is_whole = [&](int input) { return !is_floating(inputs.elements[input]); };
    Tile<T, Size, Chain::inputs_max> tile(
        [&](int input) { return inputs.strip(buffers, input, starts[input], is_whole(input) ? 0 : Size); });
    TROUPE_UNROLL
    for (int input = 0; input < Chain::inputs_max; ++input) {
      if (!is_whole(input)) continue;
      tile.of[input] = Lanes<T, Size>::from([&](int i) {
        const std::int64_t place = starts[input] + i * inputs.strides[input];
        return T(static_cast<std::int32_t>(
            load<std::int64_t>(buffers.inputs[input], inputs.elements[input], place)));
      });
    }
    const Lanes<T, Size> result = follow(tile[0], tile[1], tile[2], tile[3]);
    const ElementType element = links[link_count - 1].element;
    if constexpr (Size == 1) {
      convert(buffers.output, element, index, result[0]);
    } else {
      result.write({buffers.output, element, index * Size});
    }
  }

 private:
  /// Leaves the last rounding to the store. The inputs queue in variables, since a GPU would keep an indexed
  /// array in memory.
  template <class Values>
  TROUPE_HOST_DEVICE Values follow(Values value, Values first, Values second, Values third) const {
    const auto take = [&] {
      const Values taken = first;
      first = second;
      second = third;
      return taken;
    };
    for (int number = 0; number < link_count; ++number) {
      if (number > 0) value = rounded(value, links[number - 1].element);
      const Chain::Link& link = links[number];
      if (link.kind == Chain::Link::Kind::unary) {
        value = transform(link.unary, value);
      } else if (link.kind == Chain::Link::Kind::binary) {
        const Values other = take();
        const bool leads = link.position == 0;
        value = join(link.binary, Values::from([&](int i) { return leads ? value[i] : other[i]; }),
                     Values::from([&](int i) { return leads ? other[i] : value[i]; }));
      } else if (link.kind == Chain::Link::Kind::select) {
        const Values one = take();
        const Values other = take();
        value = Values::from([&](int i) {
          if (link.position == 0) return value[i] != 0 ? one[i] : other[i];
          return (one[i] != 0) == (link.position == 1) ? value[i] : other[i];
        });
      }
    }
    return value;
  }

  // Naming each function keeps the rare and long ones out of the kernel, and chooses once for all lanes.

  template <class Values>
  TROUPE_HOST_DEVICE static Values transform(UnaryFunction function, const Values& x) {
    using enum UnaryFunction;
    const auto by = [&](UnaryFunction known) {
      return Values::from([&](int i) { return activate(known, x[i]); });
    };
    switch (function) {
      case negate: return Values::from([&](int i) { return -x[i]; });
      case absolute: return Values::from([&](int i) { return std::abs(x[i]); });
      case relu: return Values::from([&](int i) { return x[i] < 0 ? 0 : x[i]; });
      case round: return Values::from([&](int i) { return std::nearbyint(x[i]); });
      case reciprocal: return Values::from([&](int i) { return 1 / x[i]; });
      case sqrt: return Values::from([&](int i) { return std::sqrt(x[i]); });
      case exp: return Values::from([&](int i) { return std::exp(x[i]); });
      case tanh: return Values::from([&](int i) { return std::tanh(x[i]); });
      case logistic: return by(logistic);
      case gelu: return by(gelu);
      case gelu_tanh: return by(gelu_tanh);
      case gelu_derivative: return by(gelu_derivative);
      default: return by(gelu_tanh_derivative);
    }
  }

  template <class Values>
  TROUPE_HOST_DEVICE static Values join(BinaryFunction function, const Values& a, const Values& b) {
    using enum BinaryFunction;
    switch (function) {
      case add: return Values::from([&](int i) { return a[i] + b[i]; });
      case subtract: return Values::from([&](int i) { return a[i] - b[i]; });
      case multiply: return Values::from([&](int i) { return a[i] * b[i]; });
      case divide: return Values::from([&](int i) { return a[i] / b[i]; });
      case minimum: return Values::from([&](int i) { return combine(Reduction::minimum, a[i], b[i]); });
      case maximum: return Values::from([&](int i) { return combine(Reduction::maximum, a[i], b[i]); });
      default: return Values::from([&](int i) { return compare(function, a[i], b[i]) ? 1.0F : 0.0F; });
    }
  }

  template <class Values>
  TROUPE_HOST_DEVICE static Values rounded(const Values& x, ElementType element) {
    switch (element) {
      case ElementType::float32: return x;
      case ElementType::float16: return Values::from([&](int i) { return from_float16(to_float16(x[i])); });
      case ElementType::bfloat16:
        return Values::from([&](int i) { return from_bfloat16(to_bfloat16(x[i])); });
      case ElementType::boolean: return Values::from([&](int i) { return x[i] != 0 ? 1.0F : 0.0F; });
      default:
        return Values::from([&](int i) {
          const auto bits = static_cast<std::int32_t>(truncate(x[i], element));
          if (element == ElementType::int32) return static_cast<float>(bits);
          return static_cast<float>(
              code_in(static_cast<std::uint8_t>(bits), 0, 8, element == ElementType::int8));
        });
    }
  }
};

}  // namespace troupe::kernels::portable
