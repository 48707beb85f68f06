#include "kernels/attention.h"

#include "base/elements.h"

namespace troupe::kernels {
namespace {

TensorType flat_type(ElementType element, std::size_t bytes) {
  return {element, {static_cast<std::int64_t>(divide_up(bytes, byte_width(element)))}};
}

}  // namespace

AttentionSizes::AttentionSizes(ElementType type, const Shape& queries_shape, const Shape& values_shape)
    : element(type),
      batch(queries_shape.at(0)),
      queries(queries_shape.at(1)),
      heads(queries_shape.at(2)),
      key_size(queries_shape.at(3)),
      keys(values_shape.at(1)),
      key_heads(values_shape.at(2)),
      value_size(values_shape.at(3)) {}

AttentionSizes::AttentionSizes(const Call& call)
    : AttentionSizes(call.inputs.at(0).element, call.inputs[0].shape, call.inputs.at(2).shape) {}

TensorType AttentionSizes::record() const {
  return flat_type(element, statistics_offset() + statistics().bytes().count());
}

std::size_t AttentionSizes::statistics_offset() const { return memory::aligned(result().bytes()).count(); }

TensorType AttentionSizes::operand(std::size_t input) const {
  if (input == 0) return {element, {batch, queries, heads, key_size}};
  return {element, {batch, keys, key_heads, input == 1 ? key_size : value_size}};
}

TensorType AttentionSizes::gradients() const {
  return flat_type(element, gradient_offset(2) + operand(2).bytes().count());
}

std::size_t AttentionSizes::gradient_offset(std::size_t input) const {
  Bytes offset;
  for (std::size_t earlier = 0; earlier < input; ++earlier)
    offset += memory::aligned(operand(earlier).bytes());
  return offset.count();
}

const Attention* attention_of(const Call& call) {
  const auto* gradient = std::get_if<AttentionGradient>(&call.primitive);
  return gradient != nullptr ? &gradient->attention : std::get_if<Attention>(&call.primitive);
}

std::size_t mask_input(const Call& call) { return std::holds_alternative<Attention>(call.primitive) ? 3 : 5; }

const Operand* mask_of(const Call& call) {
  const std::size_t input = mask_input(call);
  return call.inputs.size() > input + (attention_of(call)->dropout ? 1 : 0) ? &call.inputs[input] : nullptr;
}

}  // namespace troupe::kernels
