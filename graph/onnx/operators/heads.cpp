#include "graph/onnx/operators/heads.h"

namespace troupe::graph::importer {

Value split_heads(Value x, std::int64_t heads) {
  require_rank(x, 3, 3);
  checked_extent("the number of heads", heads, 1);
  if (x.size(2) % heads != 0) refuse("{} does not divide into {} heads", to_string(x.shape()), heads);
  return swap_axes(reshape(x, {x.size(0), x.size(1), heads, x.size(2) / heads}), 1, 2);
}

Value merge_heads(Value x) {
  return reshape(swap_axes(x, 1, 2), {x.size(0), x.size(2), x.size(1) * x.size(3)});
}

Value grouped_product(Value left, Value right) {
  const std::int64_t heads = checked_extent("the number of key heads", right.size(1), 1);
  const Value stacked =
      reshape(left, {left.size(0), heads, left.size(1) / heads * left.size(2), left.size(3)});
  return reshape(matmul(stacked, right), joined(sizes(left, 0, 3), {right.size(3)}));
}

Value rotate_pairs(Value x, Value cosines, Value sines, std::int64_t half, bool interleaved) {
  cosines = unsqueeze(widen(cosines), -3);
  sines = unsqueeze(widen(sines), -3);
  const Value first = widen(slice(x, 3, 0, half, interleaved ? 2 : 1));
  const Value second = widen(slice(x, 3, interleaved ? 1 : half, half, interleaved ? 2 : 1));
  const std::int64_t pair_axis = interleaved ? 4 : 3;
  const auto side = [&](Value wide) { return unsqueeze(cast(wide, x.element()), pair_axis); };
  const Value pairs =
      concat({side(first * cosines - second * sines), side(first * sines + second * cosines)}, pair_axis);
  const Value rotated = reshape(pairs, joined(sizes(x, 0, 3), {2 * half}));
  return concat({rotated, slice(x, 3, 2 * half, x.size(3) - 2 * half)}, 3);
}

}  // namespace troupe::graph::importer
