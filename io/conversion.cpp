#include "io/conversion.h"

#include <charconv>
#include <cmath>
#include <cstring>
#include <limits>
#include <optional>
#include <utility>

#include "base/elements.h"
#include "base/errors.h"
#include "base/half.h"
#include "base/shapes.h"
#include "base/text.h"
#include "io/sources.h"

namespace troupe::io {
namespace {

/// Holds every value of every element type exactly, so that each type needs only one way in and one way out.
using Number = long double;
static_assert(std::numeric_limits<Number>::digits >= 64);

struct Codec {
  Number (*get)(const std::byte* element);

  /// Returns what the element holds afterwards, which may differ from `value`.
  Number (*put)(Number value, std::byte* element);
};

template <class T>
Number get_plain(const std::byte* element) {
  T value;
  std::memcpy(&value, element, sizeof value);
  return value;
}

template <class T>
Number put_plain(Number value, std::byte* element) {
  using Limits = std::numeric_limits<T>;
  const bool in_range = !Limits::is_integer || (value >= Limits::min() && value <= Limits::max());
  const T held = in_range ? static_cast<T>(value) : T{};
  std::memcpy(element, &held, sizeof held);
  return held;
}

template <class T>
constexpr Codec plain_codec{get_plain<T>, put_plain<T>};

template <float (*widen)(std::uint16_t), std::uint16_t (*narrow)(float)>
constexpr Codec half_codec{[](const std::byte* element) -> Number {
                             std::uint16_t bits = 0;
                             std::memcpy(&bits, element, sizeof bits);
                             return widen(bits);
                           },
                           [](Number value, std::byte* element) -> Number {
                             const std::uint16_t bits = narrow(static_cast<float>(value));
                             std::memcpy(element, &bits, sizeof bits);
                             return widen(bits);
                           }};

Codec codec_of(ElementType element) {
  switch (element) {
    case ElementType::float32: return plain_codec<float>;
    case ElementType::float16: return half_codec<from_float16, to_float16>;
    case ElementType::bfloat16: return half_codec<from_bfloat16, to_bfloat16>;
    case ElementType::float64: return plain_codec<double>;
    case ElementType::int8: return plain_codec<std::int8_t>;
    case ElementType::int16: return plain_codec<std::int16_t>;
    case ElementType::int32: return plain_codec<std::int32_t>;
    case ElementType::int64: return plain_codec<std::int64_t>;
    case ElementType::uint8: return plain_codec<std::uint8_t>;
    case ElementType::uint16: return plain_codec<std::uint16_t>;
    case ElementType::uint32: return plain_codec<std::uint32_t>;
    case ElementType::uint64: return plain_codec<std::uint64_t>;
    case ElementType::boolean: return {get_plain<std::uint8_t>, put_plain<bool>};
  }
  broken("the element type is known");
}

/// A float may be rounded, though not to infinity. An integer must stay what it is.
bool is_faithful(Number value, Number held, bool may_round) {
  return held == value || (may_round && (std::isnan(value) || std::isfinite(held)));
}

bool fits_float(ElementType element) { return is_floating(element) && element != ElementType::float64; }

/// Many times quicker than the codecs, for the weights of a whole model. It stops at a value beyond the
/// range, and returns how many it has converted.
std::size_t convert_floats(ElementType source, const std::byte* from, ElementType target,
                           std::span<std::byte> to) {
  const auto read = [](ElementType element, const std::byte* data, std::size_t index) {
    float value = 0;
    std::uint16_t bits = 0;
    if (element == ElementType::float32)
      return std::memcpy(&value, data + index * sizeof value, sizeof value), value;
    std::memcpy(&bits, data + index * sizeof bits, sizeof bits);
    return element == ElementType::float16 ? from_float16(bits) : from_bfloat16(bits);
  };
  const std::size_t count = to.size() / byte_width(target);
  for (std::size_t index = 0; index < count; ++index) {
    const float value = read(source, from, index);
    if (target == ElementType::float32) {
      std::memcpy(&to[index * sizeof value], &value, sizeof value);
      continue;
    }
    const std::uint16_t bits = target == ElementType::float16 ? to_float16(value) : to_bfloat16(value);
    std::memcpy(&to[index * sizeof bits], &bits, sizeof bits);
    if (std::isinf(read(target, to.data(), index)) && !std::isinf(value)) return index;
  }
  return count;
}

Shape index_of_element(std::size_t number, const Shape& shape) {
  Shape index = dense_strides(shape);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) index[axis] = number / index[axis] % shape[axis];
  return index;
}

std::optional<Number> parse_number(std::string_view text) {
  if (text == "true" || text == "false") return text == "true";
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  Number value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || end != text.data() + text.size()) return std::nullopt;
  return value;
}

}  // namespace

StoredTensor converted(StoredTensor tensor, ElementType element) {
  if (tensor.type.element == element) return tensor;
  const bool may_round = is_floating(tensor.type.element);
  if (may_round && !is_floating(element)) {
    refuse("{} is {}, but {} is wanted; convert it first, since floats are never taken for integers",
           tensor.origin, to_string(tensor.type), to_string(element));
  }
  const std::size_t from_width = byte_width(tensor.type.element);
  const std::size_t to_width = byte_width(element);
  const ElementType source = tensor.type.element;
  const auto convert = [=, get = codec_of(source).get, put = codec_of(element).put, shape = tensor.type.shape,
                        origin = tensor.origin](std::size_t first, std::span<const std::byte> from,
                                                std::span<std::byte> to) {
    const bool are_floats = fits_float(source) && fits_float(element);
    for (std::size_t index = are_floats ? convert_floats(source, from.data(), element, to) : 0;
         index * to_width < to.size(); ++index) {
      const Number value = get(&from[index * from_width]);
      if (is_faithful(value, put(value, &to[index * to_width]), may_round)) continue;
      refuse("{} has the value {} at {}, which {} cannot hold", origin,
             may_round ? fmt::format("{}", static_cast<double>(value)) : fmt::format("{:.0f}", value),
             to_string(index_of_element(first + index, shape)), to_string(element));
    }
  };
  tensor.read = mapped(std::move(tensor.read), from_width, to_width, convert);
  tensor.type.element = element;
  return tensor;
}

Tensor parse_scalar(std::string_view text, ElementType element) {
  Tensor scalar{{element, {}}};
  const std::optional<Number> value = parse_number(lower_case(trim(text)));
  if (!value ||
      !is_faithful(*value, codec_of(element).put(*value, scalar.bytes().data()), is_floating(element))) {
    refuse("{} is not a value that {} can hold", quote(text), to_string(element));
  }
  return scalar;
}

}  // namespace troupe::io
