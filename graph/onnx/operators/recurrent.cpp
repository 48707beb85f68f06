// Recurrent layers, unrolled in time.

#include "graph/onnx/operators.h"

namespace troupe::graph::importer {
namespace {

/// The hidden state, and for an LSTM the cell state, each [batch, hidden].
using State = std::vector<Value>;

/// What stays the same through the time steps of one direction.
struct Recurrence {
  const Call& call;
  std::vector<std::string> activations;
  Value weights;  ///< [hidden, gates * hidden]
  std::optional<Value> bias;
  std::optional<Value> peepholes;

  Value clipped(Value x) const {
    return call.has("clip") ? minimum(maximum(x, -call.real("clip", 0)), call.real("clip", 0)) : x;
  }

  Value activate_unclipped(std::size_t position, Value x) const {
    const std::string& name = activations[position];
    return name == "Sigmoid" ? logistic(x) : name == "Tanh" ? tanh(x) : relu(x);
  }

  Value activate(std::size_t position, Value x) const { return activate_unclipped(position, clipped(x)); }
};

struct Cell {
  /// `projected` is the step's input times its weights, with both biases unless `keeps_bias_apart`.
  State (*advance)(const Recurrence& recurrence, Value projected, const State& state);
  std::vector<std::string> activations;
  std::size_t states = 1;
  bool keeps_bias_apart = false;
};

State advance_plain(const Recurrence& recurrence, Value projected, const State& state) {
  return {recurrence.activate(0, matmul(state[0], recurrence.weights, projected))};
}

State advance_gru(const Recurrence& recurrence, Value projected, const State& state) {
  const Value hidden = state[0];
  const std::int64_t size = hidden.size(1);
  const auto of_gates = [&](Value x) { return slice(x, -1, 0, 2 * size); };
  const auto of_candidate = [&](Value x) { return slice(x, -1, 2 * size, size); };
  const auto blend = [&](Value update, Value sum) {
    const Value candidate = recurrence.activate(1, sum);
    return State{candidate + update * (hidden - candidate)};
  };
  if (recurrence.call.flag("linear_before_reset")) {
    const Value recurrent = matmul(hidden, recurrence.weights, recurrence.bias);
    const auto gates = chunks(recurrence.activate(0, of_gates(projected) + of_gates(recurrent)), 1, 2);
    return blend(gates[0], of_candidate(projected) + gates[1] * of_candidate(recurrent));
  }
  const auto gates =
      chunks(recurrence.activate(0, matmul(hidden, of_gates(recurrence.weights), of_gates(projected))), 1, 2);
  return blend(gates[0],
               matmul(gates[1] * hidden, of_candidate(recurrence.weights), of_candidate(projected)));
}

State advance_lstm(const Recurrence& recurrence, Value projected, const State& state) {
  // The gates are input, output, forget and candidate.
  const std::vector<Value> sums = chunks(matmul(state[0], recurrence.weights, projected), 1, 4);
  const auto gate = [&](std::size_t index, Value cell) {
    const auto& peepholes = recurrence.peepholes;
    return recurrence.activate(
        0, peepholes ? sums[index] + chunks(*peepholes, 0, 3)[index] * cell : sums[index]);
  };
  const Value input = gate(0, state[1]);
  const Value forget = recurrence.call.flag("input_forget") ? 1 - input : gate(2, state[1]);
  const Value cell = forget * state[1] + input * recurrence.activate(1, sums[3]);
  return {gate(1, cell) * recurrence.activate_unclipped(2, cell), cell};
}

Value entry(Value x, std::int64_t index) { return squeeze(slice(x, 0, index, 1), 0); }

/// Swaps the batch and the time or direction axis if the call has the batch first.
Value batch_second(const Call& call, Value x) { return call.flag("layout") ? swap_axes(x, 0, 1) : x; }

std::int64_t direction_count(const Call& call) {
  return call.text("direction", "") == "bidirectional" ? 2 : 1;
}

std::vector<std::string> activations_of(const Call& call, const Cell& cell, std::int64_t direction) {
  const std::vector<std::string> all = call.texts("activations");
  if (all.empty()) return cell.activations;
  const std::int64_t count = std::ssize(cell.activations);
  // RNN's default lists two even for one direction.
  if (std::ssize(all) < count * direction_count(call)) refuse("it has too few activations");
  return {all.begin() + direction * count, all.begin() + (direction + 1) * count};
}

struct Unrolled {
  Value outputs;  ///< [time, 1, batch, hidden]
  State last;
};

Unrolled unroll(const Call& call, const Cell& cell, std::int64_t direction) {
  const Value x = batch_second(call, call[0]);
  Recurrence recurrence{call, activations_of(call, cell, direction),
                        swap_axes(entry(call[2], direction), 0, 1)};
  std::optional<Value> bias;
  if (call.optional(3)) {
    const std::vector<Value> biases = chunks(entry(call[3], direction), 0, 2);
    bias = cell.keeps_bias_apart ? biases[0] : biases[0] + biases[1];
    recurrence.bias = biases[1];
  }
  if (call.optional(7)) recurrence.peepholes = entry(call[7], direction);
  const Value projected = matmul(x, swap_axes(entry(call[1], direction), 0, 1), bias);

  const Value zeros = full(call.builder, {x.element(), {x.size(1), call[2].size(2)}}, 0);
  State state;
  while (state.size() < cell.states) {
    const std::optional<Value> initial = call.optional(5 + state.size());
    state.push_back(initial ? broadcast_to(entry(batch_second(call, *initial), direction), zeros.shape())
                            : zeros);
  }
  const bool backwards = direction == 1 || call.text("direction", "") == "reverse";
  std::vector<Value> outputs(x.size(0), zeros);
  for (std::int64_t step = 0; step < x.size(0); ++step) {
    const std::int64_t time = backwards ? x.size(0) - 1 - step : step;
    State next = cell.advance(recurrence, entry(projected, time), state);
    outputs[time] = next[0];
    if (call.optional(4)) {
      const Value within = unsqueeze(less(time, call[4]), 1);
      outputs[time] = select(within, next[0], zeros);
      for (std::size_t part = 0; part < next.size(); ++part)
        next[part] = select(within, next[part], state[part]);
    }
    outputs[time] = reshape(outputs[time], joined({1, 1}, zeros.shape()));
    state = std::move(next);
  }
  return {concat(outputs, 0), state};
}

Results recur(const Call& call, const Cell& cell) {
  for (const std::size_t input : {0, 1, 2}) require_rank(call[input], 3, 3);
  if (const std::int64_t steps = batch_second(call, call[0]).size(0); steps < 1 || steps > time_steps_max) {
    refuse("it must have from 1 to {} time steps, got {}", time_steps_max, steps);
  }
  std::vector<Value> outputs;
  std::vector<std::vector<Value>> last(cell.states);
  for (std::int64_t direction = 0; direction < direction_count(call); ++direction) {
    const Unrolled unrolled = unroll(call, cell, direction);
    outputs.push_back(unrolled.outputs);
    for (std::size_t part = 0; part < last.size(); ++part)
      last[part].push_back(unsqueeze(unrolled.last[part], 0));
  }
  std::vector results{call.flag("layout") ? move_axis(concat(outputs, 1), 2, 0) : concat(outputs, 1)};
  for (const std::vector<Value>& parts : last) results.push_back(batch_second(call, concat(parts, 0)));
  return results;
}

Results rnn(const Call& call) { return recur(call, {advance_plain, {"Tanh"}}); }
Results gru(const Call& call) {
  return recur(call, {advance_gru, {"Sigmoid", "Tanh"}, 1, call.flag("linear_before_reset")});
}
Results lstm(const Call& call) { return recur(call, {advance_lstm, {"Sigmoid", "Tanh", "Tanh"}, 2}); }

#define TROUPE_RECURRENT_ATTRIBUTES                                      \
  "activations=Sigmoid|Tanh|Relu activation_alpha activation_beta clip " \
  "direction=forward|reverse|bidirectional hidden_size layout"

constexpr Operator recurrent_table[] = {
    {"GRU", in_float32<gru>, TROUPE_RECURRENT_ATTRIBUTES " linear_before_reset"},
    {"LSTM", in_float32<lstm>, TROUPE_RECURRENT_ATTRIBUTES " input_forget"},
    {"RNN", in_float32<rnn>, TROUPE_RECURRENT_ATTRIBUTES},
};

}  // namespace

std::span<const Operator> recurrent_operators() { return recurrent_table; }

}  // namespace troupe::graph::importer
