#include "pipeline/compile/flow/joining.h"

#include <utility>

namespace troupe::pipeline {

std::vector<int> count_readings(const Dataflow& flow) {
  std::vector<int> readings(flow.buffers.size());
  for (const Dataflow::Operation& operation : flow.operations) {
    for (const Dataflow::Access& input : operation.inputs) ++readings[input.buffer];
  }
  for (const Dataflow::Output& output : flow.outputs) ++readings[output.buffer];
  return readings;
}

bool reads_whole(const Dataflow& flow, const Dataflow::Operation& reader, std::size_t position) {
  const kernels::Operand& operand = reader.call.inputs[position];
  return is_dense(operand.shape, operand.strides) && TensorType{operand.element, operand.shape}.bytes() ==
                                                         flow.buffers[reader.inputs[position].buffer].size;
}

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

}  // namespace troupe::pipeline
