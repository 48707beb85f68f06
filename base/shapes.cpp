#include "base/shapes.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/elements.h"
#include "base/errors.h"

namespace troupe {

std::int64_t element_count(std::span<const std::int64_t> shape) {
  // Leaves room to multiply by an element's width and to add up many tensors.
  constexpr std::int64_t elements_max = std::int64_t{1} << 48;
  std::int64_t nonzero = 1;
  bool empty = false;
  for (const std::int64_t size : shape) {
    if (size < 0) refuse("the shape [{}] has a negative size", fmt::join(shape, ", "));
    if (size > elements_max / nonzero) refuse("the shape [{}] is too large", fmt::join(shape, ", "));
    nonzero *= std::max<std::int64_t>(size, 1);
    empty = empty || size == 0;
  }
  return empty ? 0 : nonzero;
}

Strides dense_strides(const Shape& shape) {
  Strides strides(shape.size());
  std::int64_t stride = 1;
  for (std::size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) strides[axis] = stride;
  return strides;
}

bool is_dense(const Shape& shape, const Strides& strides) {
  std::int64_t stride = 1;
  for (std::size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) {
    if (shape[axis] != 1 && strides[axis] != stride) return element_count(shape) == 0;
  }
  return true;
}

Shape broadcast_shapes(const Shape& first, const Shape& second) {
  const bool first_longer = first.size() >= second.size();
  Shape result = first_longer ? first : second;
  const Shape& shorter = first_longer ? second : first;
  auto size = result.end() - std::ssize(shorter);
  for (const std::int64_t other : shorter) {
    if (*size == 1) *size = other;
    if (other != 1 && other != *size) {
      refuse("the shapes {} and {} do not broadcast", to_string(first), to_string(second));
    }
    ++size;
  }
  return result;
}

std::int64_t normalize_axis(std::int64_t axis, std::int64_t rank) {
  if (axis < -rank || axis >= rank) refuse("axis {} is out of range for rank {}", axis, rank);
  return axis < 0 ? axis + rank : axis;
}

Bytes TensorType::bytes() const { return Bytes{byte_width(element)} * element_count(shape); }

std::string to_string(ElementType type) {
  constexpr std::array names{"float32", "float16", "bfloat16", "float64", "int8",   "int16", "int32",
                             "int64",   "uint8",   "uint16",   "uint32",  "uint64", "bool"};
  return names.at(static_cast<std::size_t>(type));
}

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

std::string to_string(const TensorType& type) { return to_string(type.element) + to_string(type.shape); }

}  // namespace troupe
