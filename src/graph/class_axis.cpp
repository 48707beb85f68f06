#include "graph/class_axis.h"

#include <algorithm>
#include <map>

#include "base/errors.h"
#include "graph/inspect.h"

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

/// The axis of the input `x` that becomes `axis` of `y`.
std::optional<std::int64_t> axis_before(Value y, std::int64_t axis, Value x) {
  if (const auto* transpose = y.node().as<Transpose>()) return transpose->permutation[axis];
  if (!y.node().as<Reshape>()) return x.rank() == y.rank() ? std::optional{axis} : std::nullopt;
  const Strides strides = dense_strides(x.shape());
  for (std::int64_t source = 0; source < x.rank(); ++source) {
    if (x.size(source) == y.size(axis) && strides[source] == dense_strides(y.shape())[axis]) return source;
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::int64_t> feature_axis(Value x, const Axes& candidates) {
  Builder& builder = x.builder();
  std::vector<bool> reads_data;
  for (NodeIndex index = 0; index <= x.index(); ++index) {
    const Node& node = builder.node(index);
    reads_data.push_back(node.as<Input>() || std::ranges::any_of(node.inputs, [&](NodeIndex input) {
                           return reads_data[input];
                         }));
  }
  // The candidate that each axis of each value becomes, which is followed back from the latest value on.
  std::map<std::pair<NodeIndex, std::int64_t>, std::int64_t> open;
  for (const std::int64_t axis : candidates) open[{x.index(), axis}] = axis;
  for (auto next = open.rbegin(); next != open.rend(); ++next) {
    const Value y{builder, next->first.first};
    const std::int64_t axis = next->first.second;
    const std::optional<std::size_t> sole = operand_behind(y, axis);
    if (sole && !reads_data[y.input(*sole).index()] && !builder.is_constant(y.input(*sole)))
      return next->second;
    for (std::size_t position = 0; position < y.node().inputs.size(); ++position) {
      const Value input = y.input(position);
      if (!reads_data[input.index()] || sole.value_or(position) != position) continue;
      if (const auto source = axis_before(y, axis, input))
        open.try_emplace({input.index(), *source}, next->second);
    }
  }
  return std::nullopt;
}

std::int64_t find_class_axis(Value logits, const Shape& labels) {
  const std::int64_t last = logits.rank() - 1;
  Axes suiting;
  for (std::int64_t axis = std::min<std::int64_t>(1, std::max<std::int64_t>(last, 0)); axis <= last; ++axis) {
    Shape positions = logits.shape();
    positions[axis] = 1;
    if (logits.size(axis) > 1 && without_unit_axes(positions) == without_unit_axes(labels))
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
