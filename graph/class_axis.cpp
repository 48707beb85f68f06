#include "graph/class_axis.h"

#include <algorithm>
#include <map>

#include "base/errors.h"
#include "graph/inspect.h"
#include "graph/row_digit.h"

namespace troupe::graph {
namespace {

/// The operand of a layer that brings an axis of its result, if only one does.
std::optional<std::size_t> operand_behind(Value y, std::int64_t axis) {
  if (y.node().as<kernels::MatMul>() && axis >= y.rank() - 2) return axis == y.rank() - 1 ? 1 : 0;
  if (y.node().as<kernels::Convolution>()) return axis == 1 ? 1 : 0;
  if (const auto* gather = y.node().as<kernels::Gather>())
    return axis != gather->axis && unbroadcast(y.input(0)).size(axis) > 1 ? std::optional{0} : std::nullopt;
  return std::nullopt;
}

/// Where the input `x` has what is `digit` in `y`, which a reshape may have merged with other axes.
std::optional<RowDigit> digit_before(Value y, RowDigit digit, Value x) {
  if (y.node().as<Reshape>()) return RowDigit::at_stride(x.shape(), digit.stride(y.shape()), digit.rows);
  if (x.rank() != y.rank() || x.count() == 0) return std::nullopt;
  const bool is_whole_axis = digit.rows == y.size(digit.axis);
  if (const auto* transpose = y.node().as<Transpose>()) digit.axis = transpose->permutation[digit.axis];
  if (is_whole_axis) digit.rows = x.size(digit.axis);
  return digit;
}

}  // namespace

std::optional<std::int64_t> feature_axis(Value x, const Axes& candidates) {
  Builder& builder = x.builder();
  std::vector<bool> reads_data;
  for (NodeIndex index = 0; index <= x.index(); ++index) {
    const Node& node = builder.node(index);
    reads_data.push_back(node.as<Input>() || reads_any(node, reads_data));
  }
  // The candidate that each axis of each value becomes, which is followed back from the latest value on.
  std::map<std::pair<NodeIndex, RowDigit>, std::int64_t> open;
  for (const std::int64_t axis : candidates) open[{x.index(), {axis, 1, x.size(axis)}}] = axis;
  for (auto next = open.rbegin(); next != open.rend(); ++next) {
    const Value y{builder, next->first.first};
    const RowDigit digit = next->first.second;
    const std::optional<std::size_t> sole = operand_behind(y, digit.axis);
    if (sole && !reads_data[y.input(*sole).index()] && !builder.is_constant(y.input(*sole)))
      return next->second;
    for (std::size_t position = 0; position < y.node().inputs.size(); ++position) {
      const Value input = y.input(position);
      if (!reads_data[input.index()] || sole.value_or(position) != position) continue;
      if (const auto source = digit_before(y, digit, input))
        open.try_emplace({input.index(), *source}, next->second);
    }
  }
  return std::nullopt;
}

std::int64_t find_class_axis(Value logits, const Shape& labels) {
  const std::int64_t last = logits.rank() - 1;
  Axes suiting;
  for (std::int64_t axis = std::min<std::int64_t>(1, std::max<std::int64_t>(last, 0)); axis <= last; ++axis) {
    const Shape positions = with_size(logits.shape(), axis, 1);
    if (logits.count() > 0 && logits.size(axis) > 1 &&
        without_unit_axes(positions) == without_unit_axes(labels))
      suiting.push_back(axis);
  }
  if (suiting.empty() || suiting == Axes{last}) return last;
  if (const std::optional<std::int64_t> axis = feature_axis(logits, suiting)) return *axis;
  refuse(
      "the model does not show which axis of its output {} holds the classes for labels of shape {}; name it "
      "with --class-axis",
      to_string(logits.shape()), to_string(labels));
}

}  // namespace troupe::graph
