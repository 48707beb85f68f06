#include "kernels/cuda/library_calls/weight_panels.h"

#include <algorithm>

namespace troupe::kernels::cuda {

std::optional<WeightPanels> WeightPanels::of(const Call& call) {
  constexpr std::int64_t few_rows_max = 16;
  constexpr std::int64_t panel_elements_max = 1 << 22;
  constexpr std::int64_t columns_unit = 256;
  const auto* product = std::get_if<QuantizedMatMul>(&call.primitive);
  if (product == nullptr || product->gives_weights || call.output.shape[0] <= few_rows_max)
    return std::nullopt;

  const ElementType element = call.output.element;
  const std::int64_t columns = call.output.shape[1];
  const std::int64_t depth = call.inputs[0].shape[1];
  const std::int64_t width =
      std::max<std::int64_t>(panel_elements_max / depth / columns_unit, 1) * columns_unit;
  const Piece left = Piece::of_input(call, 0);
  const Piece output{aligned_operand(call.output), {}};
  QuantizedMatMul expansion = *product;
  expansion.gives_weights = true;

  WeightPanels panels;
  const Piece room = panels.reserve({element, {std::min(width, columns), depth}});
  std::vector<Piece> results;
  for (std::int64_t first = 0; first < columns; first += width) {
    const std::int64_t count = std::min(width, columns - first);
    const auto part_of = [&](std::size_t input, std::size_t axis) {
      return Piece::of_input(call, input).sliced(axis, first, count);
    };
    const Piece weights =
        panels.add(expansion, {left, part_of(1, 0), part_of(2, 0), part_of(3, 0)}, room.sliced(0, 0, count));
    std::vector inputs{left, weights.swapped(0, 1)};
    if (call.inputs.size() > 4) inputs.push_back(part_of(4, 1));
    const Piece result = count == columns ? output : panels.reserve({element, {call.output.shape[0], count}});
    results.push_back(panels.add(MatMul{}, inputs, result));
  }
  if (results.size() > 1) panels.add(Concat{1}, results, output);
  for (Part& part : panels.parts) part.call.allows_tf32 = call.allows_tf32;
  return panels;
}

}  // namespace troupe::kernels::cuda
