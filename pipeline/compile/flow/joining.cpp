#include "pipeline/compile/flow/joining.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/elements.h"
#include "graph/layout.h"
#include "kernels/contracts.h"
#include "kernels/epilogue.h"

namespace troupe::pipeline {
namespace {

/// By buffer. Being an output of the model counts as being read.
std::vector<int> count_readings(const Dataflow& flow) {
  std::vector<int> readings(flow.buffers.size());
  for (const Dataflow::Operation& operation : flow.operations) {
    for (const Dataflow::Access& input : operation.inputs) ++readings[input.buffer];
  }
  for (const Dataflow::Output& output : flow.outputs) ++readings[output.buffer];
  return readings;
}

/// Whether an input is all of a buffer, in its order.
bool reads_whole(const Dataflow& flow, const Dataflow::Operation& reader, std::size_t position) {
  const kernels::Operand& operand = reader.call.inputs[position];
  return is_dense(operand.shape, operand.strides) && TensorType{operand.element, operand.shape}.bytes() ==
                                                         flow.buffers[reader.inputs[position].buffer].size;
}

/// Removes the marked operations, and leaves their outputs as empty buffers.
Dataflow without_operations(Dataflow flow, const std::vector<bool>& is_removed) {
  std::vector<Dataflow::Operation> all = std::exchange(flow.operations, {});
  for (std::size_t index = 0; index < all.size(); ++index) {
    Dataflow::Buffer& output = flow.buffers[all[index].output];
    if (is_removed[index]) {
      output = {{}, graph::Literal{}, Bytes{}};
      continue;
    }
    if (auto* computed = std::get_if<Dataflow::Computed>(&output.source))
      computed->operation = static_cast<int>(flow.operations.size());
    flow.operations.push_back(std::move(all[index]));
  }
  return flow;
}

/// Where a call would hold an activation, if it can have one and has none yet.
kernels::Activation* free_activation(kernels::Call& call) {
  kernels::Activation* activation = nullptr;
  if (auto* product = std::get_if<kernels::MatMul>(&call.primitive)) activation = &product->activation;
  auto* convolution = std::get_if<kernels::Convolution>(&call.primitive);
  if (convolution != nullptr && convolution->pass == kernels::Convolution::Pass::forward)
    activation = &convolution->activation;
  return activation != nullptr && !*activation && is_floating(call.output.element) ? activation : nullptr;
}

/// Whether a buffer can be read by `writer` as easily as by a later operation.
bool is_there_for(const Dataflow& flow, Dataflow::BufferIndex buffer, const Dataflow::Operation& writer) {
  const Dataflow::Operation* producer = flow.producer(buffer);
  if (producer == nullptr) return flow.state(buffer) == nullptr;
  return producer < &writer && producer->origin <= writer.origin;
}

/// Makes `writer` do what `reader` does with the input at `position`, if a kernel could fuse that.
bool extend(const Dataflow& flow, Dataflow::Operation& writer, const Dataflow::Operation& reader,
            std::size_t position) {
  kernels::Activation* activation = free_activation(writer.call);
  if (activation == nullptr) return false;
  if (const auto* unary = std::get_if<kernels::Unary>(&reader.call.primitive)) {
    using enum kernels::UnaryFunction;
    if (unary->function == relu || unary->function == gelu_tanh) *activation = unary->function;
    return activation->has_value();
  }
  const auto* binary = std::get_if<kernels::Binary>(&reader.call.primitive);
  if (binary == nullptr || binary->function != kernels::BinaryFunction::add ||
      !std::holds_alternative<kernels::Convolution>(writer.call.primitive) ||
      writer.inputs.size() != kernels::convolution_addend || reader.call.output != writer.call.output ||
      !is_there_for(flow, reader.inputs[1 - position].buffer, writer)) {
    return false;
  }
  writer.call.inputs.push_back(reader.call.inputs[1 - position]);
  writer.inputs.push_back(reader.inputs[1 - position]);
  writer.cost = cost_of(writer.call);
  return true;
}

std::optional<kernels::Operand> reshaped(const kernels::Operand& operand, const Shape& shape) {
  const auto layout = graph::view_layout({graph::Reshape{}, {}, {operand.element, shape}}, {operand});
  return layout ? std::optional{layout->operand} : std::nullopt;
}

bool is_square(const Dataflow::Operation& operation) {
  const auto* binary = std::get_if<kernels::Binary>(&operation.call.primitive);
  return binary != nullptr && binary->function == kernels::BinaryFunction::multiply &&
         operation.inputs[0].buffer == operation.inputs[1].buffer &&
         operation.inputs[0].offset == operation.inputs[1].offset &&
         operation.call.inputs[0].strides == operation.call.inputs[1].strides;
}

class ChainJoiner {
 public:
  explicit ChainJoiner(Dataflow flow)
      : flow_(std::move(flow)), readers_(count_readings(flow_)), is_absorbed_(flow_.operations.size()) {}

  Dataflow join() && {
    for (int index = 0; index < std::ssize(flow_.operations); ++index) {
      Operation& reader = flow_.operations[index];
      if (reader.cost.matrix_operations > 0) last_product_ = index;
      if (flow_.state(reader.output) != nullptr) continue;
      absorb_square(reader);
      for (std::size_t position = reader.inputs.size(); position > 0 && !absorb(reader, position - 1);)
        --position;
    }
    return without_operations(std::move(flow_), is_absorbed_);
  }

 private:
  using Operation = Dataflow::Operation;

  bool absorb(Operation& reader, std::size_t position) {
    const Dataflow::BufferIndex buffer = reader.inputs[position].buffer;
    const Operation* writer = flow_.producer(buffer);
    const std::optional<kernels::Chain::Link> link = kernels::as_link(reader.call, position);
    if (!link || writer == nullptr || readers_[buffer] != 1 || !reads_whole(flow_, reader, position) ||
        writer->inputs.size() + reader.inputs.size() - 1 > kernels::Chain::inputs_max ||
        !may_wait(*writer, reader)) {
      return false;
    }
    std::optional<kernels::Call> call = as_chain(writer->call, reader.call.output);
    if (!call) return false;
    std::get<kernels::Chain>(call->primitive).links.push_back(*link);
    std::vector<Dataflow::Access> inputs = writer->inputs;
    for (std::size_t other = 0; other < reader.inputs.size(); ++other) {
      if (other == position) continue;
      call->inputs.push_back(reader.call.inputs[other]);
      inputs.push_back(reader.inputs[other]);
    }
    reader.call = *std::move(call);
    reader.inputs = std::move(inputs);
    reader.cost = cost_of(reader.call);
    is_absorbed_[flow_.index_of(*writer)] = true;
    return true;
  }

  void absorb_square(Operation& reader) {
    auto* reduce = std::get_if<kernels::Reduce>(&reader.call.primitive);
    if (reduce == nullptr || reader.call.output.element != ElementType::float32) return;
    const Operation* writer = flow_.producer(reader.inputs[0].buffer);
    if (writer == nullptr || !is_square(*writer) || readers_[writer->output] != 1 ||
        !reads_whole(flow_, reader, 0) || !may_wait(*writer, reader)) {
      return;
    }
    const std::optional<kernels::Operand> root =
        reshaped(writer->call.inputs[0], reader.call.inputs[0].shape);
    if (!root || !is_dense(root->shape, root->strides)) return;  // Strides decide the order of the sums.
    reduce->squares = true;
    reader.call.inputs = {*root};
    reader.inputs = {writer->inputs[0]};
    is_absorbed_[flow_.index_of(*writer)] = true;
  }

  /// The start of a chain that gives `output`, with room for another link.
  static std::optional<kernels::Call> as_chain(const kernels::Call& call, const TensorType& output) {
    kernels::Chain chain;
    if (const auto* begun = std::get_if<kernels::Chain>(&call.primitive)) chain = *begun;
    if (const auto first = kernels::as_link(call, 0)) chain.links = {*first};
    if (chain.links.empty() || chain.links.size() == kernels::Chain::links_max) return std::nullopt;
    kernels::Call started{std::move(chain), {}, output};
    for (const kernels::Operand& input : call.inputs) {
      const std::optional<kernels::Operand> operand = reshaped(input, output.shape);
      if (!operand) return std::nullopt;
      started.inputs.push_back(*operand);
    }
    return started;
  }

  /// Work that joins another model node's may change stages. It must not take a weight or a saved activation
  /// along, or make a place where a cut is likely dearer.
  bool may_wait(const Operation& writer, const Operation& reader) const {
    if (writer.backward != reader.backward) return false;
    if (writer.origin == reader.origin) return true;
    if (writer.backward) return false;
    std::set<Dataflow::BufferIndex> held;
    for (const Dataflow::Access& input : writer.inputs) {
      if (flow_.state(input.buffer) != nullptr) return false;
      if (!std::holds_alternative<graph::Literal>(flow_.buffers[input.buffer].source))
        held.insert(input.buffer);
    }
    Bytes bytes;
    for (const Dataflow::BufferIndex buffer : held) bytes += flow_.buffers[buffer].size;
    return flow_.index_of(writer) > last_product_ || bytes <= writer.call.output.bytes();
  }

  Dataflow flow_;
  std::vector<int> readers_;
  std::vector<bool> is_absorbed_;
  int last_product_ = -1;
};

}  // namespace

Dataflow join_epilogues(Dataflow flow) {
  if (flow.trains) return flow;
  const std::vector<int> readings = count_readings(flow);
  std::vector<bool> is_joined(flow.operations.size());
  for (std::size_t index = 0; index < flow.operations.size(); ++index) {
    Dataflow::Operation& reader = flow.operations[index];
    if (reader.call.routine || flow.state(reader.output) != nullptr) continue;
    for (std::size_t position = 0; position < reader.inputs.size() && !is_joined[index]; ++position) {
      const Dataflow::BufferIndex buffer = reader.inputs[position].buffer;
      const auto* computed = std::get_if<Dataflow::Computed>(&flow.buffers[buffer].source);
      if (computed == nullptr || readings[buffer] != 1 || !reads_whole(flow, reader, position)) continue;
      Dataflow::Operation& writer = flow.operations[computed->operation];
      if (writer.floating || !extend(flow, writer, reader, position)) continue;
      flow.buffers[reader.output].source = *computed;
      std::swap(writer.output, reader.output);
      is_joined[index] = true;
    }
  }
  return without_operations(std::move(flow), is_joined);
}

Dataflow join_chains(Dataflow flow) { return ChainJoiner{std::move(flow)}.join(); }

}  // namespace troupe::pipeline
