#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/kernel.h"

namespace troupe::kernels {

/// A score that its mask puts this far below another of its row has no weight, and need not be computed.
/// float16's lowest number is beyond it.
inline constexpr double hiding_gap = 60000;

/// The sizes of an Attention or its gradient, and where their results lie in their one output.
struct AttentionSizes {
  AttentionSizes(ElementType type, const Shape& queries_shape, const Shape& values_shape);
  explicit AttentionSizes(const Call& call);

  std::int64_t group() const { return heads / key_heads; }
  TensorType result() const { return {element, {batch, queries, heads, value_size}}; }
  TensorType statistics() const { return {ElementType::float32, {batch, heads, queries}}; }

  /// The output of an Attention that keeps statistics, and where they start in it, in bytes.
  TensorType record() const;
  std::size_t statistics_offset() const;

  /// The queries, keys or values, by their number among the inputs.
  TensorType operand(std::size_t input) const;

  /// The output of an AttentionGradient, and where an input's gradient starts in it, in bytes.
  TensorType gradients() const;
  std::size_t gradient_offset(std::size_t input) const;

  ElementType element;
  std::int64_t batch;
  std::int64_t queries;
  std::int64_t heads;
  std::int64_t key_size;
  std::int64_t keys;
  std::int64_t key_heads;
  std::int64_t value_size;
};

/// The settings of an Attention or an AttentionGradient, and null for any other call.
const Attention* attention_of(const Call& call);

/// Which input of either a mask would be, and that input, or null if there is none.
std::size_t mask_input(const Call& call);
const Operand* mask_of(const Call& call);

}  // namespace troupe::kernels
