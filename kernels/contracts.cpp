#include "kernels/contracts.h"

#include <algorithm>

#include "base/overloaded.h"

namespace troupe::kernels {
namespace {

bool is_linkable(UnaryFunction function) {
  using enum UnaryFunction;
  return function == negate || function == absolute || function == relu || function == reciprocal ||
         function == sqrt || function == exp || function == logistic || function == tanh || function >= gelu;
}

bool is_linkable(BinaryFunction function) {
  using enum BinaryFunction;
  return function <= divide || function == minimum || function == maximum || is_comparison(function);
}

}  // namespace

bool may_overwrite(const Call& call, std::size_t input) {
  const Operand& operand = call.inputs[input];
  if (call.routine || TensorType{operand.element, operand.shape} != call.output ||
      !is_dense(operand.shape, operand.strides)) {
    return false;
  }
  if (is_any_of<Unary, Binary, Select, Chain, SoftmaxGradient, NormalizeGradient>(call)) return true;
  if (is_any_of<MatMul>(call)) return input == 2;
  return input == 0 && is_any_of<Scatter, Softmax, Normalize, AttentionWeights, LogLikelihoodGradient>(call);
}

std::optional<Chain::Link> as_link(const Call& call, std::size_t position) {
  const auto is_single = [](ElementType element) { return element <= ElementType::bfloat16; };
  const auto fits = [&](ElementType element) {
    return is_single(element) || element == ElementType::boolean;
  };
  if (call.routine || call.inputs.empty() || !fits(call.output.element) ||
      !std::ranges::all_of(call.inputs, fits, &Operand::element)) {
    return std::nullopt;
  }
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
