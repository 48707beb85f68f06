#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "troupe/tensor_type.h"

namespace troupe {

/// Distances between neighbours along each axis, in elements. 0 repeats an element; negative runs backwards.
using Strides = std::vector<std::int64_t>;

/// Axis numbers.
using Axes = std::vector<std::int64_t>;

/// Throws Refusal for a negative size, or a product that overflows.
std::int64_t element_count(std::span<const std::int64_t> shape);

Strides dense_strides(const Shape& shape);

/// Whether the elements lie in row-major order with no gap.
bool is_dense(const Shape& shape, const Strides& strides);

/// The shape that NumPy's rules give both. Throws Refusal if there is none.
Shape broadcast_shapes(const Shape& first, const Shape& second);

/// Counts a negative axis from the end. Throws Refusal if it is out of range.
std::int64_t normalize_axis(std::int64_t axis, std::int64_t rank);

template <class Integer>
constexpr Integer divide_up(Integer amount, Integer unit) {
  return (amount + unit - 1) / unit;
}

}  // namespace troupe
