// Operators on integers that stand for (integer - zero point) * scale. graph/integer_products.h finds the
// codes behind their products.

#include "base/elements.h"
#include "graph/onnx/operators.h"
#include "graph/onnx/operators/integers.h"
#include "graph/onnx/operators/windows.h"
#include "graph/quantized.h"

namespace troupe::graph::importer {
namespace {

/// A scale or zero point that is one number, a list along `axis`, or one for each block along it.
Value spread_over(Value setting, Value x, std::int64_t axis, std::int64_t block = 0) {
  if (setting.count() == 1) return reshape(setting, {});
  if (block == 0) return setting.rank() == 1 ? along(setting, axis, x.rank()) : setting;
  return gather(setting, iota(x.builder(), x.size(axis)) / block, axis);
}

Value spread_as_written(const Call& call, Value setting) {
  return spread_over(setting, call[0], call.integer("axis", 1), call.integer("block_size", 0));
}

Value less_zero_point(Value x, std::optional<Value> zero_point, std::int64_t axis, ElementType element) {
  x = cast(x, element);
  return zero_point ? x - cast(spread_over(*zero_point, x, axis), element) : x;
}

/// Rounds to even, and saturates.
Value quantize_scaled(Value scaled, Value zero_point) {
  const ElementType element = zero_point.element();
  if (byte_width(element) > 2 || !is_integer(element)) refuse("it cannot quantize to {}", to_string(element));
  const Value rounded = unary(UnaryFunction::round, widen(scaled));
  return saturate(rounded + cast(zero_point, rounded.element()), element);
}

Results quantize_linear(const Call& call) {
  const ElementType precision = call.element("precision", widened(call[1].element()));
  const Value zero_point =
      call.optional(2).value_or(scalar(call.builder, call.element("output_dtype", ElementType::uint8), 0));
  return quantize_scaled(cast(call[0], precision) / cast(spread_as_written(call, call[1]), precision),
                         spread_as_written(call, zero_point));
}

bool are_bytes(Value x) { return x.element() == ElementType::int8 || x.element() == ElementType::uint8; }

/// Weights stay as they are stored, and each reader dequantises what it needs.
Value dequantize_weights(const Call& call) {
  const Value codes = call[0];
  const Value zero_point = call.optional(2).value_or(scalar_like(call[1], 0));
  const std::int64_t axis = call.integer("axis", 1);
  if (const std::int64_t block = call.integer("block_size", 0); block != 0)
    return dequantize(codes, call[1], zero_point, {axis, block});
  return dequantize(codes, spread_over(call[1], codes, axis), spread_over(zero_point, codes, axis));
}

Results dequantize_linear(const Call& call) {
  const ElementType element = call.element("output_dtype", call[1].element());
  if (are_bytes(call[0]) && call[0].rank() > 0 && is_stored(call[0]) && element == call[1].element())
    return dequantize_weights(call);
  const Value scale = widen(spread_as_written(call, call[1]));
  Value x = cast(call[0], scale.element());
  if (call.optional(2)) x = x - cast(spread_as_written(call, call[2]), scale.element());
  return cast(x * scale, element);
}

Results dynamic_quantize_linear(const Call& call) {
  const Value x = call[0];
  const auto extreme = [&](Reduction reduction) { return reshape(reduce(reduction, x, all_axes(x)), {}); };
  const Value lowest = minimum(extreme(Reduction::minimum), 0);
  const Value width = maximum(extreme(Reduction::maximum), 0) - lowest;
  const Value scale = select(equal(width, 0), scalar_like(x, 1), width / 255);
  const Value zero_point = quantize_scaled(-lowest / scale, scalar(call.builder, ElementType::uint8, 0));
  return {quantize_scaled(x / scale, zero_point), scale, zero_point};
}

Value integer_product(Value left, std::optional<Value> left_zero, Value right,
                      std::optional<Value> right_zero) {
  return matmul(less_zero_point(left, left_zero, -2, ElementType::int32),
                less_zero_point(right, right_zero, -1, ElementType::int32));
}

Results matmul_integer(const Call& call) {
  return integer_product(call[0], call.optional(2), call[1], call.optional(3));
}

Results qlinear_matmul(const Call& call) {
  const Value product = cast(integer_product(call[0], call[2], call[3], call[5]), ElementType::float32);
  const Value scale =
      widen(spread_over(call[1], call[0], -2)) * widen(spread_over(call[4], call[3], -1)) / widen(call[6]);
  return quantize_scaled(product * scale, call[7]);
}

/// Convolutions take floating point alone, and float64 holds these sums exactly.
Value integer_convolution(const Call& call, Value image, std::optional<Value> image_zero, Value weights,
                          std::optional<Value> weights_zero) {
  return convolution_of(call, less_zero_point(image, image_zero, 1, ElementType::float64),
                        less_zero_point(weights, weights_zero, 0, ElementType::float64), std::nullopt);
}

Results conv_integer(const Call& call) {
  return cast(integer_convolution(call, call[0], call.optional(2), call[1], call.optional(3)),
              ElementType::int32);
}

Results qlinear_conv(const Call& call) {
  Value sums = cast(integer_convolution(call, call[0], call[2], call[3], call[5]), ElementType::float32);
  if (call.optional(8)) sums = sums + along(cast(call[8], sums.element()), 1, sums.rank());
  const Value scale = widen(call[1]) * widen(call[4]) / widen(call[6]);
  return quantize_scaled(sums * spread_over(scale, sums, 1), call[7]);
}

constexpr Operator quantization_table[] = {
    {"ConvInteger", conv_integer, TROUPE_WINDOW_ATTRIBUTES " group"},
    {"DequantizeLinear", dequantize_linear, "axis block_size output_dtype=element", 1},
    {"DynamicQuantizeLinear", in_float32<dynamic_quantize_linear>},
    {"MatMulInteger", matmul_integer},
    {"QLinearConv", qlinear_conv, TROUPE_WINDOW_ATTRIBUTES " group", 1},
    {"QLinearMatMul", qlinear_matmul, "", 1},
    {"QuantizeLinear", quantize_linear, "axis block_size output_dtype=element precision=element saturate", 1},
};

}  // namespace

std::span<const Operator> quantization_operators() { return quantization_table; }

}  // namespace troupe::graph::importer
