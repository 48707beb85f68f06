#include "pipeline/compile/flow/epilogues.h"

#include <utility>

#include "base/elements.h"
#include "kernels/epilogue.h"
#include "pipeline/compile/flow/joining.h"

namespace troupe::pipeline {
namespace {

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

}  // namespace troupe::pipeline
