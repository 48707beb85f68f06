// Adapters in a saved ONNX file.

#include "graph/onnx/adapters.h"
#include "graph/onnx/initializers.h"
#include "graph/onnx/module_weights.h"
#include "graph/onnx/wire.h"
#include "io/tensor_proto.h"

namespace troupe::graph::importer {
namespace {

/// The two factors of the branch, as [inputs, rank] and [rank, outputs], with the scale in the second.
std::pair<Value, Value> factors_of(Builder& builder, const OnnxModel& model, const Adapter& adapter,
                                   const TrainedContents& contents) {
  const auto turned = [&](ParameterIndex index) {
    return swap_axes(builder.literal(io::load(present_contents(model.parameters[index], contents(index)))), 0,
                     1);
  };
  const Value down = turned(adapter.down);
  return {down, turned(adapter.up) * (adapter.alpha / static_cast<double>(down.size(1)))};
}

Tensor merged_weight(const OnnxModel& model, const Adapter& adapter, const TrainedContents& contents) {
  Builder builder;
  const Value weight = builder.literal(
      io::load(present_contents(model.parameters[*adapter.merges_into], contents(*adapter.merges_into))));
  const auto [down, up] = factors_of(builder, model, adapter, contents);
  const Value change =
      adapter.has_inputs_first ? matmul(down, up) : matmul(swap_axes(up, 0, 1), swap_axes(down, 0, 1));
  return builder.evaluate(cast(widen(weight) + cast(change, widened(weight.element())), weight.element()));
}

/// `product` then gives its result to the branch, whose last node takes over its output.
void insert_branch(onnx::GraphProto& graph, int place, const std::string& down, const std::string& up,
                   Initializers& names) {
  onnx::NodeProto& product = *graph.mutable_node(place);
  const std::string output = product.output(0);
  const auto add = [&](const char* type, const std::vector<std::string>& inputs) -> onnx::NodeProto& {
    onnx::NodeProto& node = *graph.add_node();
    node.set_op_type(type);
    node.mutable_input()->Add(inputs.begin(), inputs.end());
    node.add_output(names.unused_name(output + "/lora"));
    auto& nodes = *graph.mutable_node();
    std::rotate(nodes.pointer_begin() + ++place, nodes.pointer_end() - 1, nodes.pointer_end());
    return node;
  };
  product.set_output(0, names.unused_name(output + "/base"));
  const std::string low = add("MatMul", {product.input(0), down}).output(0);
  add("Add", {product.output(0), add("MatMul", {low, up}).output(0)}).set_output(0, output);
}

std::vector<onnx::GraphProto*> graphs_of(onnx::ModelProto& message) {
  std::vector<onnx::GraphProto*> graphs;
  for_each_graph(*message.mutable_graph(), [&](onnx::GraphProto& graph) { graphs.push_back(&graph); });
  return graphs;
}

std::ptrdiff_t place_of_graph(const std::vector<onnx::GraphProto*>& graphs, const onnx::NodeProto& node) {
  const auto holds_it = [&](const onnx::GraphProto* graph) {
    return std::count(graph->node().pointer_begin(), graph->node().pointer_end(), &node) > 0;
  };
  return std::ranges::find_if(graphs, holds_it) - graphs.begin();
}

/// That of a product's operands: its weight's, or its scales'.
ElementType element_of_product(const OnnxModel& model, std::size_t product) {
  const auto is = [&](std::size_t step, std::string_view type) {
    return model.nodes[step].operator_type == type;
  };
  Slot slot = model.steps[product].inputs.at(is(product, "MatMulNBits") ? 2 : 1);
  for (std::size_t index = product; model.tensor_in(slot) == nullptr && index-- > 0;) {
    const Step& step = model.steps[index];
    if (step.outputs.front() != slot || step.inputs.empty()) continue;
    if (is(index, "Cast"))
      return io::element_type_from_onnx(static_cast<int>(std::get<std::int64_t>(step.attributes.at("to"))))
          .value();
    slot = step.inputs[is(index, "DequantizeLinear") ? 1 : 0];
  }
  const TensorIndex* tensor = model.tensor_in(slot);
  return tensor != nullptr ? model.tensors[*tensor].contents.type.element : ElementType::float32;
}

}  // namespace

TrainedContents with_adapters_merged(const OnnxModel& model, TrainedContents contents) {
  return [&model, contents = std::move(contents)](ParameterIndex index) -> TrainedBytes {
    for (const auto& [step, adapter] : model.adapters) {
      if (index == adapter.down || index == adapter.up) return nullptr;
      if (index != adapter.merges_into) continue;
      return [&model, &merged = adapter, contents](const memory::ByteSink& sink) {
        sink(0, merged_weight(model, merged, contents).bytes());
      };
    }
    const ModelParameter& parameter = model.parameters[index];
    if (TrainedBytes trained = contents(index); trained || !parameter.in_adapter) return trained;
    return [&parameter](const memory::ByteSink& sink) {
      sink(0, io::load({parameter.type, parameter.read}).bytes());
    };
  };
}

std::vector<std::pair<onnx::TensorProto*, io::StoredTensor>> write_branches(const OnnxModel& model,
                                                                            const TrainedContents& contents,
                                                                            onnx::ModelProto& message) {
  std::vector<std::pair<onnx::TensorProto*, io::StoredTensor>> added;
  if (model.adapters.empty()) return added;
  TensorContents tensors;
  for (const onnx::TensorProto* tensor : tensors_of(message)) tensors[tensor];
  Initializers initializers{message, tensors};
  // The two branches of an If may have nodes that look alike.
  const std::vector<onnx::GraphProto*> originals = graphs_of(const_cast<onnx::ModelProto&>(*model.message));
  const std::vector<onnx::GraphProto*> copies = graphs_of(message);
  for (const auto& [step, adapter] : model.adapters) {
    if (adapter.merges_into) continue;
    Builder builder;
    const auto add = [&, element = element_of_product(model, step), &module = adapter.module](
                         const char* part, Value factor) {
      const io::StoredTensor stored = io::stored(builder.evaluate(cast(factor, element)));
      onnx::TensorProto* tensor = initializers.add(initializers.unused_name(module + part), stored);
      added.emplace_back(tensor, stored);
      return tensor->name();
    };
    const auto [down, up] = factors_of(builder, model, adapter, contents);
    const std::array names{add(".lora_A", down), add(".lora_B", up)};
    const onnx::NodeProto& product = *model.steps[step].message;
    onnx::GraphProto& graph = *copies[place_of_graph(originals, product)];
    const auto found = std::ranges::find_if(graph.node(), [&](const onnx::NodeProto& node) {
      return std::ranges::equal(node.output(), product.output());
    });
    ensure(found != graph.node().end(), "a saved model keeps its products");
    insert_branch(graph, static_cast<int>(found - graph.node().begin()), names[0], names[1], initializers);
  }
  return added;
}

}  // namespace troupe::graph::importer
