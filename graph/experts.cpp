#include "graph/experts.h"

#include "base/errors.h"
#include "graph/inspect.h"

namespace troupe::graph {
namespace {

/// A stack of matrices that is picked whole from a larger one.
struct Gathered {
  Value gather;
  bool is_transposed = false;
};

std::optional<Gathered> as_gathered(const Rewriter& rewriter, Value stack) {
  const auto* view = stack.node().as<Transpose>();
  const bool is_transposed = view && view->permutation == Axes{0, 2, 1} && rewriter.readers(stack) == 1;
  Value x = is_transposed ? stack.input(0) : stack;
  while (x.node().as<Reshape>() && rewriter.readers(x) == 1) x = x.input(0);
  const auto* gather = x.node().as<kernels::Gather>();
  if (!gather || gather->axis != 0 || rewriter.readers(x) != 1 || x.size(0) != stack.size(0))
    return std::nullopt;
  const Value indices = unbroadcast(x.input(1));
  const bool picks_whole =
      indices.count() == x.size(0) && indices.size(0) == x.size(0) && x.input(0).size(0) > 0;
  return picks_whole ? std::optional{Gathered{x, is_transposed}} : std::nullopt;
}

}  // namespace

Value grouped_matmul(Value left, Value groups, Value matrices) {
  const bool suits = is_floating(left.element()) && left.element() == matrices.element() &&
                     left.rank() == 2 && matrices.rank() == 3 && left.size(1) == matrices.size(1);
  if (!suits)
    refuse("the rows {} cannot be multiplied by the experts {}", to_string(left.type()),
           to_string(matrices.type()));
  kernels::GroupedMatMul kind;
  std::vector inputs{left, reshape(groups, {left.size(0), 1}), matrices};
  if (const auto* view = matrices.node().as<Transpose>(); view && view->permutation == Axes{0, 2, 1}) {
    const auto* quantization = matrices.input(0).node().as<kernels::Dequantize>();
    if (quantization && quantization->axis == 2) {
      kind.quantization = *quantization;
      inputs.pop_back();
      std::ranges::copy(inputs_of(matrices.input(0)), std::back_inserter(inputs));
    }
  }
  return left.builder().add(kind, inputs, {left.element(), {left.size(0), matrices.size(2)}});
}

Value matrices_of(Value product) {
  const auto& quantization = product.node().as<kernels::GroupedMatMul>()->quantization;
  if (!quantization) return product.input(2);
  const TensorType type{product.element(),
                        {product.input(2).size(0), product.size(1), product.input(0).size(1)}};
  return swap_axes(
      product.builder().add(*quantization, {product.input(2), product.input(3), product.input(4)}, type), 1,
      2);
}

std::optional<Value> absorb_gathered_matrices(Rewriter& rewriter, Value old) {
  if (!old.node().as<kernels::MatMul>() || old.node().inputs.size() != 2 || old.rank() != 3 ||
      !is_floating(old.element()))
    return std::nullopt;
  for (const std::size_t side : {0, 1}) {
    // The other side is a column if it is on the right, and a row if it is on the left.
    const Value stack = old.input(side);
    const std::optional<Gathered> found =
        old.size(side == 0 ? 2 : 1) == 1 ? as_gathered(rewriter, stack) : std::nullopt;
    if (!found) continue;
    const auto [gather, is_transposed] = *found;
    const Value table = rewriter.renewed(gather.input(0));
    Value matrices =
        reshape(table, {table.size(0), stack.size(is_transposed ? 2 : 1), stack.size(is_transposed ? 1 : 2)});
    if (is_transposed != (side == 0)) matrices = swap_axes(matrices, 1, 2);
    // Looking the indices up wraps and checks them, as the gather did.
    const Value indices = reshape(rewriter.renewed(unbroadcast(gather.input(1))), {old.size(0)});
    const Value groups = gather_elements(iota(table.builder(), table.size(0)), indices, 0,
                                         gather.node().as<kernels::Gather>()->wraps);
    const Value rows = reshape(rewriter.renewed(old.input(1 - side)), {old.size(0), matrices.size(1)});
    rewriter.record_fusion(gather.node().origin);
    return reshape(grouped_matmul(rows, groups, matrices), old.shape());
  }
  return std::nullopt;
}

}  // namespace troupe::graph
