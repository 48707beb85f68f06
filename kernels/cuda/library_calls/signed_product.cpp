#include "kernels/cuda/library_calls/signed_product.h"

namespace troupe::kernels::cuda {

std::optional<SignedProduct> SignedProduct::of(const Call& call) {
  using Step = IntegerMatMul::Step;
  const auto* given = std::get_if<IntegerMatMul>(&call.primitive);
  if (given == nullptr || given->step != Step::whole) return std::nullopt;
  const std::int64_t depth = call.inputs[0].shape.back();
  if (depth == 0 || call.output.bytes() == Bytes{}) return std::nullopt;

  const std::size_t last = call.output.shape.size() - 1;
  const auto whole_accesses = [](std::int64_t size) {
    return divide_up<std::int64_t>(size, vector_alignment) * std::int64_t{vector_alignment};
  };
  SignedProduct product;
  const auto signed_lines = [&](const Piece& codes) {
    Shape shape = codes.operand.shape;
    shape[last - 1] = whole_accesses(shape[last - 1] + 1);
    shape[last] = whole_accesses(depth);
    return product.add(IntegerMatMul{Step::signed_lines}, {codes},
                       product.reserve({ElementType::int8, shape}));
  };
  const Piece left = signed_lines(Piece::of_input(call, 0));
  const Piece right = signed_lines(Piece::of_input(call, 1).swapped(last - 1, last)).swapped(last - 1, last);
  Shape shape = left.operand.shape;
  shape[last] = right.operand.shape[last];
  const Piece sums = product.add(MatMul{}, {left, right}, product.reserve({ElementType::int32, shape}));
  product.add(IntegerMatMul{Step::correction, depth},
              {sums, Piece::of_input(call, 2), Piece::of_input(call, 3)}, {aligned_operand(call.output), {}});
  return product;
}

}  // namespace troupe::kernels::cuda
