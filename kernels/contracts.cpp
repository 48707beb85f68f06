#include "kernels/contracts.h"

#include <algorithm>

#include "base/elements.h"
#include "base/overloaded.h"

namespace troupe::kernels {
namespace {

bool is_linkable(UnaryFunction function) {
  using enum UnaryFunction;
  return function == negate || function == absolute || function == relu || function == round ||
         function == reciprocal || function == sqrt || function == exp || function == logistic ||
         function == tanh || function >= gelu;
}

bool is_linkable(BinaryFunction function) {
  using enum BinaryFunction;
  return function <= divide || function == minimum || function == maximum || is_comparison(function);
}

}  // namespace

Reach reach_of(const Operand& operand) {
  if (element_count(operand.shape) == 0) return {};
  const auto width = static_cast<std::int64_t>(byte_width(operand.element));
  Reach reach{0, width};
  for (std::size_t axis = 0; axis < operand.shape.size(); ++axis)
    (operand.strides[axis] < 0 ? reach.begin : reach.end) +=
        (operand.shape[axis] - 1) * operand.strides[axis] * width;
  return reach;
}

ConvolutionShapes shapes_of(const Call& call) {
  const Shape& first = call.inputs[0].shape;
  const Shape& second = call.inputs[1].shape;
  switch (std::get<Convolution>(call.primitive).pass) {
    case Convolution::Pass::forward: return {first, second, call.output.shape};
    case Convolution::Pass::image_gradient: return {call.output.shape, second, first};
    default: return {first, call.output.shape, second};
  }
}

bool may_overwrite(const Call& call, std::size_t input) {
  const Operand& operand = call.inputs[input];
  if (call.routine || TensorType{operand.element, operand.shape} != call.output ||
      !is_dense(operand.shape, operand.strides)) {
    return false;
  }
  if (is_any_of<Unary, Binary, Select, Chain, SoftmaxGradient, NormalizeGradient>(call)) return true;
  if (is_any_of<MatMul>(call)) return input == 2;
  if (const auto* grouped = std::get_if<GroupedMatMul>(&call.primitive))
    return input == 3 && !grouped->quantization;
  return input == 0 &&
         is_any_of<Scatter, Softmax, Normalize, AttentionWeights, AttentionDropout, LogLikelihoodGradient>(
             call);
}

std::optional<Chain::Link> as_link(const Call& call, std::size_t position) {
  const auto fits = [](ElementType element) { return is_single(element) || element == ElementType::boolean; };
  if (call.routine || call.inputs.empty()) return std::nullopt;
  const auto [first, second] = std::minmax(call.inputs[0].element, call.output.element);
  const bool is_quantizing = is_any_of<Cast>(call) && first == ElementType::float32 && is_quantized(second);
  if (!is_quantizing &&
      !(fits(call.output.element) && std::ranges::all_of(call.inputs, fits, &Operand::element)))
    return std::nullopt;
  using Kind = Chain::Link::Kind;
  Chain::Link link{.position = static_cast<std::uint8_t>(position), .element = call.output.element};
  const bool is_arithmetic = is_single(call.inputs[0].element);
  const bool suits =
      std::visit(Overloaded{[&](const Unary& unary) {
                              link.kind = Kind::unary;
                              return is_arithmetic && is_linkable(link.unary = unary.function);
                            },
                            [&](const Binary& binary) {
                              link.kind = Kind::binary;
                              return is_arithmetic && is_linkable(link.binary = binary.function);
                            },
                            [&](const Select&) {
                              link.kind = Kind::select;
                              return true;
                            },
                            [&](const Cast&) { return call.inputs[0].element != call.output.element; },
                            [](const auto&) { return false; }},
                 call.primitive);
  return suits ? std::optional{link} : std::nullopt;
}

}  // namespace troupe::kernels
