#pragma once

#include <cstddef>
#include <optional>

#include "kernels/kernel.h"

// What every device's kernels take of their calls, and allow a plan to do with them.
namespace troupe::kernels {

template <class... Primitives>
bool is_any_of(const Call& call) {
  return (std::holds_alternative<Primitives>(call.primitive) || ...);
}

/// Whether the type is computed in float32.
constexpr bool is_single(ElementType element) { return element <= ElementType::bfloat16; }

/// The integers of quantised models: their codes, and sums of those.
constexpr bool is_quantized(ElementType element) {
  return element == ElementType::int8 || element == ElementType::uint8 || element == ElementType::int32;
}

/// The bytes that an operand spans, counted from its first element.
struct Reach {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

Reach reach_of(const Operand& operand);

/// A convolution's three tensors, whichever of them its pass gives.
struct ConvolutionShapes {
  const Shape& image;
  const Shape& weights;
  const Shape& result;
};

ConvolutionShapes shapes_of(const Call& call);

/// Whether the output may be the same memory as this input.
bool may_overwrite(const Call& call, std::size_t input);

/// The call as a link of a Chain that takes the running value at `position`, if it can be one.
std::optional<Chain::Link> as_link(const Call& call, std::size_t position);

}  // namespace troupe::kernels
