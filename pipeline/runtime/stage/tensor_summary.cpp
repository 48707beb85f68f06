#include "pipeline/runtime/stage/tensor_summary.h"

#include <fmt/core.h>

#include <cmath>

#include "base/elements.h"
#include "base/half.h"
#include "base/shapes.h"

namespace troupe::pipeline {
namespace {

/// Holds every value of every element type exactly, the 64-bit integers included.
using Number = long double;

/// Reads elements by their place.
class Elements {
 public:
  explicit Elements(const Tensor& tensor)
      : element_(tensor.element()), data_(tensor.bytes().data()), count_(element_count(tensor.shape())) {}

  std::int64_t count() const { return count_; }

  Number operator[](std::int64_t index) const {
    switch (element_) {
      case ElementType::float32: return read<float>(index);
      case ElementType::float16: return from_float16(read<std::uint16_t>(index));
      case ElementType::bfloat16: return from_bfloat16(read<std::uint16_t>(index));
      case ElementType::float64: return read<double>(index);
      case ElementType::int8: return read<std::int8_t>(index);
      case ElementType::int16: return read<std::int16_t>(index);
      case ElementType::int32: return read<std::int32_t>(index);
      case ElementType::int64: return read<std::int64_t>(index);
      case ElementType::uint16: return read<std::uint16_t>(index);
      case ElementType::uint32: return read<std::uint32_t>(index);
      case ElementType::uint64: return read<std::uint64_t>(index);
      case ElementType::uint8:
      case ElementType::boolean: break;
    }
    return read<std::uint8_t>(index);
  }

  std::string text(Number value) const {
    if (element_ == ElementType::boolean) return value != 0 ? "true" : "false";
    if (is_floating(element_))
      return std::isnan(value) ? "nan" : fmt::format("{:.6g}", static_cast<double>(value));
    return value < 0 ? std::to_string(static_cast<std::int64_t>(value))
                     : std::to_string(static_cast<std::uint64_t>(value));
  }

 private:
  template <class Stored>
  Stored read(std::int64_t index) const {
    return reinterpret_cast<const Stored*>(data_)[index];
  }

  ElementType element_;
  const std::byte* data_;
  std::int64_t count_;
};

}  // namespace

NonFinite count_non_finite(const Tensor& tensor) {
  NonFinite found;
  const auto note = [&](auto value) {
    found.nans += std::isnan(value) ? 1 : 0;
    found.infinities += std::isinf(value) ? 1 : 0;
  };
  if (tensor.element() == ElementType::float32) {  // Most of what is checked, and many times faster so.
    std::ranges::for_each(tensor.values<float>(), note);
  } else if (is_floating(tensor.element())) {
    const Elements elements{tensor};
    for (std::int64_t index = 0; index < elements.count(); ++index)
      note(static_cast<double>(elements[index]));
  }
  return found;
}

std::string ends_of(const Tensor& tensor) {
  constexpr std::int64_t end_length = 4;
  const Elements elements{tensor};
  std::string text;
  for (std::int64_t index = 0; index < elements.count(); ++index) {
    if (index == end_length && elements.count() > 2 * end_length) {
      text += ", ...";
      index = elements.count() - end_length;
    }
    text += (index > 0 ? ", " : "") + elements.text(elements[index]);
  }
  return '[' + text + ']';
}

std::string statistics_of(const Tensor& tensor) {
  const Elements elements{tensor};
  std::int64_t count = 0;
  Number least = INFINITY;
  Number greatest = -least;
  Number mean = 0;
  Number squares = 0;  // Of the distances from the mean, by Welford's method.
  for (std::int64_t index = 0; index < elements.count(); ++index) {
    const Number value = elements[index];
    if (!std::isfinite(value)) continue;
    least = std::min(least, value);
    greatest = std::max(greatest, value);
    const Number step = value - mean;
    mean += step / ++count;
    squares += step * (value - mean);
  }
  std::string others = fmt::format("non-finite {}", elements.count() - count);
  if (count == 0) return others;
  return fmt::format("min {}  max {}  mean {:.6g}  deviation {:.6g}  {}", elements.text(least),
                     elements.text(greatest), static_cast<double>(mean),
                     static_cast<double>(std::sqrt(squares / count)), others);
}

}  // namespace troupe::pipeline
