#include "kernels/epilogue.h"

namespace troupe::kernels {

std::vector<Call> epilogue_of(const Call& call) {
  const auto* product = std::get_if<MatMul>(&call.primitive);
  const auto* convolution = std::get_if<Convolution>(&call.primitive);
  if (product == nullptr && convolution == nullptr) return {};
  Operand sums = Operand::dense(call.output);
  sums.is_aligned = true;
  std::vector<Call> calls;
  if (convolution != nullptr && call.inputs.size() > convolution_addend) {
    calls.push_back({Binary{BinaryFunction::add}, {sums, call.inputs[convolution_addend]}, call.output});
  }
  if (const Activation& activation = product != nullptr ? product->activation : convolution->activation) {
    calls.push_back({Unary{*activation}, {sums}, call.output});
  }
  return calls;
}

Call without_epilogue(Call call) {
  if (auto* product = std::get_if<MatMul>(&call.primitive)) product->activation.reset();
  if (auto* convolution = std::get_if<Convolution>(&call.primitive)) {
    convolution->activation.reset();
    if (call.inputs.size() > convolution_addend) call.inputs.pop_back();
  }
  return call;
}

}  // namespace troupe::kernels
