#include "pipeline/compile/flow/dataflow.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/elements.h"
#include "base/lists.h"
#include "graph/layout.h"
#include "pipeline/compile/flow/joining.h"

namespace troupe::pipeline {
namespace {

using graph::Assignment;
using graph::Layout;
using graph::Node;
using graph::NodeIndex;

class DataflowMaker {
 public:
  explicit DataflowMaker(const graph::Graph& graph)
      : graph_(graph), views_(graph.nodes.size()), reader_counts_(graph.nodes.size()) {}

  Dataflow make() && {
    flow_.fused = graph_.fused;
    flow_.chunked_loss = graph_.chunked_loss;
    flow_.bound_inputs = graph_.bound_inputs;
    flow_.trains = !graph_.gradients.empty();
    count_readers();
    find_gradients();
    for (NodeIndex index = 0; index < std::ssize(graph_.nodes); ++index) {
      const std::size_t first = flow_.operations.size();
      add_node(index);
      for (Dataflow::Operation& operation : std::span{flow_.operations}.subspan(first))
        operation.node = index;
    }
    for (const graph::Output& output : graph_.outputs) add_output(output);
    for (const Assignment& statistic : graph_.statistics) store(statistic);
    return std::move(flow_);
  }

 private:
  struct View {
    Dataflow::BufferIndex buffer = 0;
    Layout layout;
  };

  /// Who an operation is done for.
  struct Tag {
    graph::Origin origin = 0;
    bool backward = false;
  };

  void count_readers() {
    for (const Node& node : graph_.nodes) {
      for (const NodeIndex input : node.inputs) ++reader_counts_[input];
    }
    for (const Assignment& gradient : graph_.gradients) ++reader_counts_[gradient.node];
  }

  /// A gradient is added to its accumulator as soon as it is there, or else computed straight into it.
  void find_gradients() {
    for (const Assignment& gradient : graph_.gradients) {
      NodeIndex index = gradient.node;
      std::vector<NodeIndex> reshapes;
      while (reader_counts_[index] == 1 && graph_.nodes[index].as<graph::Reshape>()) {
        reshapes.push_back(std::exchange(index, graph_.nodes[index].inputs[0]));
      }
      if (reader_counts_[index] == 1 && can_accumulate(graph_.nodes[index], gradient)) {
        computed_in_place_[index] = &gradient;
        for (const NodeIndex reshape : reshapes) reader_counts_[reshape] = -1;
      } else {
        added_after_.emplace(gradient.node, &gradient);
      }
    }
  }

  bool can_accumulate(const Node& node, const Assignment& gradient) const {
    if (!node.backward || node.origin != gradient.origin) return false;
    if (node.as<kernels::MatMul>()) return node.inputs.size() == 2;
    if (const auto* grouped = node.as<kernels::GroupedMatMul>())
      return grouped->pass == kernels::GroupedMatMul::Pass::weight_gradient;
    const auto* scatter = node.as<kernels::Scatter>();
    return scatter != nullptr && scatter->reduction == kernels::Reduction::sum && is_zero(node.inputs[0]);
  }

  bool is_zero(NodeIndex index) const {
    while (graph_.nodes[index].is_view()) index = graph_.nodes[index].inputs[0];
    const auto* literal = graph_.nodes[index].as<graph::Literal>();
    return literal != nullptr &&
           std::ranges::all_of(literal->tensor.bytes(), [](std::byte byte) { return byte == std::byte{}; });
  }

  void add_node(NodeIndex index) {
    const Node& node = graph_.nodes[index];
    if (reader_counts_[index] < 0) return;
    if (const auto found = computed_in_place_.find(index); found != computed_in_place_.end()) {
      accumulate_in_place(node, *found->second);
      return;
    }
    views_[index] = view_of(node);
    for (auto [entry, end] = added_after_.equal_range(index); entry != end; ++entry) {
      const View total = accumulator(*entry->second, node.type);
      write(kernels::Binary{kernels::BinaryFunction::add}, {total, views_[index]}, total,
            {entry->second->origin, true});
    }
  }

  View view_of(const Node& node) {
    const Tag tag{node.origin, node.backward};
    if (element_count(node.type.shape) == 0)
      return add_buffer({node.type, graph::Literal{Tensor{node.type}}});
    if (const auto* input = node.as<graph::Input>()) return add_buffer({node.type, *input});
    if (const auto* literal = node.as<graph::Literal>()) return add_buffer({node.type, *literal});
    if (const auto* parameter = node.as<graph::Parameter>()) {
      return add_buffer({node.type, StateKey::of_weight(parameter->index, node.type.element)});
    }
    if (const auto* store = node.as<kernels::StorePages>()) {
      View pages = add_buffer({node.type, StateKey{.kind = StateKey::Kind::pages, .number = store->layer}});
      write(*store, inputs_of(node), pages, tag);
      return pages;
    }
    if (const auto* primitive = node.as<kernels::Primitive>()) {
      return compute(*primitive, inputs_of(node), node.type, tag);
    }
    if (const auto* opaque = node.as<graph::Opaque>()) return invoke(*opaque, node, tag);
    const View& input = views_[node.inputs[0]];
    if (const auto* unpack = node.as<graph::Unpack>()) {
      const auto offset = static_cast<std::int64_t>(unpack->offset / byte_width(node.type.element));
      return {input.buffer, {Layout::dense(node.type).operand, offset}};
    }
    if (auto layout = graph::view_layout(node, input.layout)) return {input.buffer, *std::move(layout)};
    return {copy(input, tag).buffer, Layout::dense(node.type)};
  }

  View invoke(const graph::Opaque& opaque, const Node& node, Tag tag) {
    std::vector<View> inputs = inputs_of(node);
    for (View& input : inputs) {
      if (!is_dense(input.layout.operand.shape, input.layout.operand.strides)) input = copy(input, tag);
    }
    View output = compute({}, inputs, node.type, tag);
    Dataflow::Operation& operation = flow_.operations.back();
    operation.call.routine = opaque.routine;
    operation.cost = cost_of(operation.call);
    operation.floating = false;
    return output;
  }

  void accumulate_in_place(const Node& node, const Assignment& gradient) {
    std::vector<View> inputs = inputs_of(node);
    const View total{accumulator(gradient, graph_.nodes[gradient.node].type).buffer,
                     Layout::dense(node.type)};
    (node.as<kernels::Scatter>() ? inputs[0] : inputs.emplace_back()) = total;
    write(*node.as<kernels::Primitive>(), inputs, total, {gradient.origin, true});
  }

  View accumulator(const Assignment& gradient, const TensorType& type) {
    return add_buffer({type, StateKey{StateKey::Kind::gradient, gradient.parameter, gradient.origin}});
  }

  void add_output(const graph::Output& output) {
    const Node& node = graph_.nodes[output.node];
    View view = views_[output.node];
    const Dataflow::Operation* producer = flow_.producer(view.buffer);
    const bool sendable = producer != nullptr && !producer->floating &&
                          flow_.buffers[view.buffer].size == node.type.bytes() &&
                          is_dense(view.layout.operand.shape, view.layout.operand.strides);
    if (!sendable && node.type.bytes() != Bytes{}) {
      view = copy(view, {node.origin, node.backward});
      flow_.operations.back().floating = false;
    }
    flow_.outputs.push_back({output.name, node.type, view.buffer});
  }

  /// These come last, so that the forward pass reads the old values.
  void store(const Assignment& statistic) {
    const TensorType& type = graph_.nodes[statistic.node].type;
    const View target = add_buffer({type, StateKey::of_weight(statistic.parameter, type.element)});
    write(kernels::Cast{}, {views_[statistic.node]}, target, {statistic.origin});
  }

  std::vector<View> inputs_of(const Node& node) const {
    std::vector<View> inputs = transformed(node.inputs, [&](NodeIndex input) { return views_[input]; });
    return inputs;
  }

  View add_buffer(Dataflow::Buffer buffer) {
    flow_.buffers.push_back(std::move(buffer));
    return {static_cast<int>(flow_.buffers.size()) - 1, Layout::dense(flow_.buffers.back().type)};
  }

  View copy(const View& view, Tag tag) {
    return compute(kernels::Cast{}, {view}, {view.layout.operand.element, view.layout.operand.shape}, tag);
  }

  View compute(const kernels::Primitive& primitive, const std::vector<View>& inputs, const TensorType& type,
               Tag tag) {
    View output = add_buffer({type, Dataflow::Computed{static_cast<int>(flow_.operations.size())}});
    write(primitive, inputs, output, tag);
    flow_.operations.back().floating = std::ranges::all_of(inputs, [&](const View& input) {
      const Dataflow::Operation* producer = flow_.producer(input.buffer);
      return producer != nullptr ? producer->floating
                                 : std::holds_alternative<graph::Literal>(flow_.buffers[input.buffer].source);
    });
    return output;
  }

  void write(const kernels::Primitive& primitive, const std::vector<View>& inputs, const View& output,
             Tag tag) {
    kernels::Call call{primitive, {}, {output.layout.operand.element, output.layout.operand.shape}};
    if (element_count(call.output.shape) == 0) return;
    std::vector<Dataflow::Access> accesses;
    for (const View& input : inputs) {
      call.inputs.push_back(input.layout.operand);
      accesses.push_back({input.buffer, input.layout.offset_bytes()});
    }
    flow_.operations.push_back(
        {std::move(call), std::move(accesses), output.buffer, tag.origin, tag.backward});
  }

  const graph::Graph& graph_;
  Dataflow flow_;
  std::vector<View> views_;
  std::vector<int> reader_counts_;  ///< Negative for a node that accumulating in place makes needless.
  std::map<NodeIndex, const Assignment*> computed_in_place_;
  std::multimap<NodeIndex, const Assignment*> added_after_;
};

}  // namespace

Dataflow make_dataflow(const graph::Graph& graph) {
  return join_chains(join_epilogues(DataflowMaker{graph}.make()));
}

}  // namespace troupe::pipeline
