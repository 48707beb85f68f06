#include "graph/decoder/positions.h"

#include "base/errors.h"
#include "graph/inspect.h"

namespace troupe::graph {

TensorType resized(TensorType type, std::int64_t stride, std::int64_t from, std::int64_t to) {
  const std::optional<RowDigit> digit = RowDigit::at_stride(type.shape, stride, from);
  if (!digit) type.shape = {element_count(type.shape)};
  std::int64_t& size = type.shape[digit ? digit->axis : 0];
  size = size / from * to;
  return type;
}

Value PositionRewriter::rewrite(NodeIndex node, std::int64_t stride) {
  constexpr int depth_max = 500;
  // Layers that read the same rotary table then share one lookup.
  const Value x{old_, stride != 0 ? causal_.first_equivalents[node] : node};
  if (const auto known = known_.find({x.index(), stride}); known != known_.end()) return known->second;
  if (++depth_ > depth_max)
    refuse("the model cannot generate, because a constant takes over {} steps to compute", depth_max);
  Builder& builder = positions_.builder();
  const Origin reader = builder.origin();
  const Value result = stride == 0 ? copy(x) : at_positions(x, stride);
  builder.set_origin(reader);
  --depth_;
  return known_.emplace(std::pair{x.index(), stride}, result).first->second;
}

Value PositionRewriter::add_like(Value x, const Operation& operation, const std::vector<Value>& inputs,
                                 const TensorType& type) {
  positions_.builder().set_origin(x.node().origin);
  return positions_.builder().add(operation, inputs, type);
}

Value PositionRewriter::copy(Value x) {
  Builder& builder = positions_.builder();
  if (const auto* parameter = x.node().as<Parameter>()) return builder.parameter(parameter->index, x.type());
  if (const auto* literal = x.node().as<Literal>()) return builder.literal(literal->tensor);
  return add_like(x, x.node().operation,
                  transformed(x.node().inputs, [&](NodeIndex input) { return rewrite(input, 0); }), x.type());
}

Value PositionRewriter::at_positions(Value x, std::int64_t stride) {
  const Node& node = x.node();
  const TensorType type = resized(x.type(), stride, causal_.length, positions_.count());
  if (node.as<Reshape>()) return add_like(x, Reshape{}, {rewrite(node.inputs[0], stride)}, type);
  const std::optional<RowDigit> digit = RowDigit::at_stride(x.shape(), stride, causal_.length);
  if (digit && node.as<Broadcast>() && x.input(0).size(digit->axis) == 1)
    return add_like(x, Broadcast{}, {rewrite(node.inputs[0], 0)}, type);
  if (const std::optional<Value> count = as_count(x)) return reshape(*count, type.shape);
  if (const std::optional<Value> found = digit ? as_lookup(x, *digit) : std::nullopt) return *found;

  if (digit && !node.inputs.empty()) {
    const std::vector<std::optional<RowDigit>> digits = carry_back(x, *digit);
    if (std::ranges::any_of(digits, [](const auto& one) { return one.has_value(); })) {
      std::vector<Value> inputs;
      for (const std::optional<RowDigit>& own : digits) {
        const Value input = x.input(inputs.size());
        inputs.push_back(rewrite(input.index(), own ? own->stride(input.shape()) : 0));
      }
      return add_like(x, for_rows(node.operation, *digit, positions_.count()), inputs, type);
    }
  }
  const Value table = rewrite(x.index(), 0);
  positions_.builder().set_origin(node.origin);
  return reshape(look_up(reshape(table, {-1, causal_.length, stride}), 1, 0), type.shape);
}

/// For a constant with one number for each position, if those are all equal or count up.
std::optional<Value> PositionRewriter::as_count(Value x) {
  if (x.count() != causal_.length || !old_.is_constant(x)) return std::nullopt;
  const Tensor tensor = cast_tensor(old_.evaluate(x), ElementType::float64);
  const std::span<const double> numbers = tensor.values<double>();
  const double step = numbers[1] - numbers[0];
  const bool suits =
      (step == 0 || (step == 1 && numbers[0] == std::trunc(numbers[0]))) && std::abs(numbers[0]) < 0x1p52;
  if (!suits ||
      std::ranges::adjacent_find(numbers, [&](double a, double b) { return b - a != step; }) != numbers.end())
    return std::nullopt;
  Builder& builder = positions_.builder();
  builder.set_origin(x.node().origin);
  if (step == 0) return full(builder, {x.element(), positions_.shape()}, numbers[0]);
  return cast(numbers[0] == 0 ? positions_ : positions_ + numbers[0], x.element());
}

/// For the rows that a Slice takes of a longer table.
std::optional<Value> PositionRewriter::as_lookup(Value x, RowDigit digit) {
  const auto* view = x.node().as<Slice>();
  const std::int64_t axis = digit.axis;
  if (!view || x.size(axis) != causal_.length || view->step[axis] != 1 ||
      x.input(0).size(axis) == causal_.length)
    return std::nullopt;
  Value table = rewrite(x.node().inputs[0], 0);
  positions_.builder().set_origin(x.node().origin);
  for (const std::int64_t other : all_axes(x)) {
    if (other != axis) table = slice(table, other, view->start[other], x.size(other), view->step[other]);
  }
  return look_up(table, axis, view->start[axis]);
}

Value PositionRewriter::look_up(Value table, std::int64_t axis, std::int64_t first) {
  return gather(table, first == 0 ? positions_ : positions_ + first, axis);
}

}  // namespace troupe::graph
