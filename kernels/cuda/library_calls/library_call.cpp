#include "kernels/cuda/library_calls/library_call.h"

#include <utility>

#include "kernels/attention.h"
#include "kernels/cuda/library.h"
#include "kernels/cuda/library_calls/attention.h"
#include "kernels/cuda/library_calls/convolution.h"
#include "kernels/cuda/library_calls/query_blocks.h"
#include "kernels/cuda/library_calls/signed_product.h"
#include "kernels/cuda/library_calls/weight_panels.h"
#include "kernels/epilogue.h"
#include "kernels/plain_attention.h"
#include "kernels/portable/plan.h"

namespace troupe::kernels::cuda {

Piece LibraryCall::reserve(const TensorType& type) { return Piece::in_workspace(type, workspace); }

Piece LibraryCall::prepare(const Primitive& primitive, const std::vector<Piece>& inputs,
                           const TensorType& type) {
  Piece result = reserve(type);
  before.push_back(Part::of(primitive, inputs, result));
  return result;
}

Piece LibraryCall::hold(std::vector<float> numbers) {
  constants = std::move(numbers);
  Piece held = reserve({ElementType::float32, {std::ssize(constants)}});
  constants_place = held.place;
  return held;
}

void LibraryCall::take(const Piece& input) {
  core.call.inputs.push_back(input.operand);
  core.inputs.push_back(input.place);
}

void LibraryCall::finish_with_epilogue(const Call& call) {
  for (Call& finish : epilogue_of(call)) {
    std::vector<Place> inputs{{}, {Place::Area::input, convolution_addend}};
    inputs.resize(finish.inputs.size());
    after.push_back({std::move(finish), std::move(inputs), {}});
  }
}

Bytes workspace_bytes(const Call& call) {
  const auto room_for = [](const std::optional<LibraryCall>& library_call) {
    return library_call ? library_call->workspace : Bytes{};
  };
  if (attention_of(call) != nullptr) {
    const std::optional<QueryBlocks> blocks = QueryBlocks::of(call);
    return std::max(blocks ? blocks->workspace() : room_for(attention_library_call(call)),
                    plain_attention_workspace(call, workspace_bytes, plain_scores_max));
  }
  if (const std::optional<WeightPanels> panels = WeightPanels::of(call))
    return panels->workspace_with(workspace_bytes);
  if (const std::optional<SignedProduct> product = SignedProduct::of(call))
    return product->workspace_with(workspace_bytes);
  // The portable kernel stands in if the library has no algorithm.
  const Bytes own = portable::workspace_bytes(call);
  // The fast library call only ever adds to the other's room.
  if (std::holds_alternative<MatMul>(call.primitive))
    return std::max(own, room_for(product_library_call(call, /*is_fast=*/true)));
  return std::holds_alternative<Convolution>(call.primitive)
             ? std::max(own, room_for(convolution_library_call(call)))
             : own;
}

}  // namespace troupe::kernels::cuda
