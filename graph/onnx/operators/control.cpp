// Branches, and loops, which are unrolled.

#include "graph/onnx/operators.h"

namespace troupe::graph::importer {
namespace {

Results identity(const Call& call) { return call[0]; }

/// Only the branch that is taken has been lowered.
Results if_then_else(const Call& call) {
  const std::size_t count = call.inputs.size() / 2;
  const std::size_t first = integer_of(call[0]) != 0 ? 1 : 1 + count;
  std::vector<Value> results;
  while (results.size() < call.output_count) results.push_back(call[first + results.size()]);
  return results;
}

/// The state that the iterations of a body hand on, and the further outputs that each adds to.
class Iterations {
 public:
  Iterations(const Call& call, std::vector<Value> start) : state(std::move(start)), call_(call) {}

  /// `results` are the new state and then the further outputs.
  void advance(std::span<const Value> results) {
    if (++count > time_steps_max) refuse("it takes more than {} iterations", time_steps_max);
    std::ranges::copy(results.first(state.size()), state.begin());
    scanned_.resize(results.size() - state.size());
    for (std::size_t output = 0; output < scanned_.size(); ++output) {
      const Value entry = results[state.size() + output];
      if (call_.sequences().find(entry)) refuse("only tensors can be stacked");
      scanned_[output].push_back(entry);
    }
  }

  /// Stacks each further output along its axis, which is 0 by default.
  std::vector<Value> finish(const Axes& axes = {}, const Shape& backwards = {}) && {
    for (std::size_t output = 0; output < scanned_.size(); ++output) {
      Value stack = concat(transformed(scanned_[output], [](Value entry) { return unsqueeze(entry, 0); }), 0);
      if (output < backwards.size() && backwards[output] != 0) stack = flip(stack, 0);
      state.push_back(move_axis(stack, 0, output < axes.size() ? axes[output] : 0));
    }
    return std::move(state);
  }

  std::vector<Value> state;
  std::int64_t count = 0;

 private:
  const Call& call_;
  std::vector<std::vector<Value>> scanned_;
};

std::vector<Value> inputs_from(const Call& call, std::size_t first) {
  std::vector<Value> values;
  for (std::size_t position = first; position < call.inputs.size(); ++position)
    values.push_back(call[position]);
  return values;
}

Results loop(const Call& call) {
  const std::int64_t limit =
      call.optional(0) ? integer_of(call[0]) : std::numeric_limits<std::int64_t>::max();
  const Value yes = scalar(call.builder, ElementType::boolean, 1);
  Iterations iterations{call, inputs_from(call, 2)};
  const auto run_body = [&] {
    std::vector inputs = iterations.state;
    inputs.insert(inputs.begin(), {reshape(list_of(call.builder, {iterations.count}), {}), yes});
    return call.repeat(inputs, 1 + iterations.state.size());
  };
  // A plan counts on one iteration.
  for (Value goes_on = call.optional(1).value_or(yes);
       iterations.count < limit && integer_of(goes_on, iterations.count == 0 ? 1 : 0) != 0;) {
    std::vector results = run_body();
    if (call.optional(1)) goes_on = results.front();
    if (!call.builder.is_constant(goes_on)) {
      for (Value& result : std::span{results}.subspan(1)) result = call.keep(result);
    }
    iterations.advance(std::span{results}.subspan(1));
  }
  if (iterations.count > 0 || call.output_count <= iterations.state.size())
    return std::move(iterations).finish();

  // The outputs that stay empty have their shapes from the body, unless it needs what is empty.
  std::vector<Value> results = iterations.state;
  try {
    const std::vector entries = run_body();
    for (const Value entry : std::span{entries}.subspan(1 + results.size()))
      results.push_back(slice(unsqueeze(entry, 0), 0, 0, 0));
  } catch (const Refusal&) {
    while (results.size() < call.output_count) {
      const auto type =
          call.body ? call.control->declared_output(*call.body, 1 + results.size()) : std::nullopt;
      if (!type) throw;
      results.push_back(call.builder.literal(Tensor{{type->element, joined({0}, type->shape)}}));
    }
  }
  return results;
}

/// `inputs` are the state, and then those that are scanned.
std::vector<Value> scan_over(const Call& call, std::vector<Value> inputs) {
  const std::int64_t count = call.integer("num_scan_inputs");
  if (count < 1 || count > std::ssize(inputs)) refuse("it cannot scan {} of its inputs", count);
  const Axes axes = call.integers("scan_input_axes");
  const Shape backwards = call.integers(call.opset < 9 ? "directions" : "scan_input_directions");
  std::vector<Value> scanned{inputs.end() - count, inputs.end()};
  for (std::size_t input = 0; input < scanned.size(); ++input) {
    scanned[input] = move_axis(scanned[input], input < axes.size() ? axes[input] : 0, 0);
    if (input < backwards.size() && backwards[input] != 0) scanned[input] = flip(scanned[input], 0);
    if (scanned[input].size(0) != scanned.front().size(0) || scanned[input].size(0) == 0)
      refuse("the axes that it scans must be of one length, above 0");
  }
  Iterations iterations{call, {inputs.begin(), inputs.end() - count}};
  while (iterations.count < scanned.front().size(0)) {
    inputs = iterations.state;
    for (const Value x : scanned) inputs.push_back(squeeze(slice(x, 0, iterations.count, 1), 0));
    iterations.advance(call.repeat(inputs, iterations.state.size()));
  }
  return std::move(iterations)
      .finish(call.integers("scan_output_axes"), call.integers("scan_output_directions"));
}

Results scan_inputs(const Call& call) {
  if (call.opset >= 9) return scan_over(call, call.all_inputs());
  // Opset 8 scans each row of a batch apart.
  if (call.optional(0)) refuse("troupe does not support its input sequence_lens");
  Iterations rows{call, {}};
  while (rows.count < call[1].size(0)) {
    rows.advance(scan_over(call, transformed(inputs_from(call, 1), [&](Value x) {
                             return squeeze(slice(x, 0, rows.count, 1), 0);
                           })));
  }
  return std::move(rows).finish();
}

constexpr Operator control_table[] = {
    {"Identity", identity, "", every_input, 1},
    {"If", if_then_else, "then_branch else_branch", every_input, every_input},
    {"Loop", loop, "body", every_input, every_input},
    {"Scan", scan_inputs,
     "body directions num_scan_inputs scan_input_axes scan_input_directions scan_output_axes "
     "scan_output_directions"},
};

}  // namespace

std::span<const Operator> control_operators() { return control_table; }

}  // namespace troupe::graph::importer
