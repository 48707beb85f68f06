#include "pipeline/compile/flow/precision.h"

#include "base/text.h"
#include "graph/precision.h"
#include "io/conversion.h"

namespace troupe::pipeline {
namespace {

/// Who reads what: a node for each buffer as a source, and then one for each operation.
graph::Graph dependencies_of(const Dataflow& flow) {
  graph::Graph graph;
  for (const Dataflow::Buffer& buffer : flow.buffers) {
    const auto* literal = std::get_if<graph::Literal>(&buffer.source);
    graph.nodes.push_back(
        {literal != nullptr ? graph::Operation{*literal} : graph::Input{}, {}, buffer.type});
  }
  for (const Dataflow::Operation& operation : flow.operations) {
    graph::Node node{operation.call.primitive, {}, operation.call.output};
    if (operation.call.routine) node.operation = graph::Opaque{operation.call.routine};
    for (const Dataflow::Access& input : operation.inputs) {
      const Dataflow::Operation* producer = flow.producer(input.buffer);
      node.inputs.push_back(producer != nullptr
                                ? static_cast<int>(flow.buffers.size()) + flow.index_of(*producer)
                                : input.buffer);
    }
    graph.nodes.push_back(std::move(node));
  }
  return graph;
}

}  // namespace

Dataflow with_precision(Dataflow flow, Precision precision) {
  if (precision != Precision::tf32) return flow;
  const std::vector<bool> is_sensitive = graph::find_sensitive_nodes(dependencies_of(flow));
  for (std::size_t index = flow.buffers.size(); Dataflow::Operation & operation : flow.operations) {
    operation.call.allows_tf32 = !is_sensitive[index++];
    if (operation.call.allows_tf32)
      operation.cost.tf32_operations = operation.cost.matrix_operations - operation.cost.half_operations;
  }
  return flow;
}

memory::ByteSource weight_source(const graph::ModelParameter& parameter, ElementType element) {
  return io::converted({parameter.type, parameter.read, "the weight " + quote(parameter.name)}, element).read;
}

}  // namespace troupe::pipeline
