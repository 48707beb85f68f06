#include "graph/onnx/inference_mode.h"

#include <algorithm>
#include <set>

#include "graph/onnx/initializers.h"

namespace troupe::graph::importer {
namespace {

using Nodes = google::protobuf::RepeatedPtrField<onnx::NodeProto>;

constexpr int running_mean_input = 3;

/// In inference it has one output. Those of the others that are read become the statistics that it is given.
void use_running_statistics(Nodes& nodes, int index, const std::set<std::string>& read) {
  onnx::NodeProto& node = nodes[index];
  auto& attributes = *node.mutable_attribute();
  const auto mode = std::ranges::find(attributes, "training_mode", &onnx::AttributeProto::name);
  if (mode != attributes.end()) attributes.erase(mode);
  for (; node.output_size() > 1; node.mutable_output()->RemoveLast()) {
    const int output = node.output_size() - 1;
    const int statistic = running_mean_input + (output - 1) % 2;
    if (!read.contains(node.output(output)) || statistic >= node.input_size()) continue;
    onnx::NodeProto& copy = *nodes.Add();
    copy.set_op_type("Identity");
    copy.add_input(node.input(statistic));
    copy.add_output(node.output(output));
    std::rotate(nodes.pointer_begin() + index + 1, nodes.pointer_end() - 1, nodes.pointer_end());
  }
}

void set_nodes_for_inference(Nodes& nodes, const std::set<std::string>& read) {
  for (int index = 0; index < nodes.size(); ++index) {
    onnx::NodeProto& node = nodes[index];
    if (!node.domain().empty() && node.domain() != "ai.onnx") continue;
    if (node.op_type() == "BatchNormalization") use_running_statistics(nodes, index, read);
    // Its third input turns it on.
    while (node.op_type() == "Dropout" && node.input_size() > 2) node.mutable_input()->RemoveLast();
  }
}

}  // namespace

void set_inference_mode(onnx::ModelProto& model) {
  std::vector<Nodes*> lists;
  std::set<std::string> read;
  const auto add_graph = [&](onnx::GraphProto& graph) {
    lists.push_back(graph.mutable_node());
    for (const onnx::ValueInfoProto& output : graph.output()) read.insert(output.name());
  };
  for_each_graph(*model.mutable_graph(), add_graph);
  for (onnx::FunctionProto& function : *model.mutable_functions()) {
    lists.push_back(function.mutable_node());
    read.insert(function.output().begin(), function.output().end());
    for (onnx::NodeProto& node : *function.mutable_node()) {
      for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
        if (attribute.has_g()) for_each_graph(*attribute.mutable_g(), add_graph);
      }
    }
  }
  for (const Nodes* nodes : lists) {
    for (const onnx::NodeProto& node : *nodes) read.insert(node.input().begin(), node.input().end());
  }
  read.erase("");
  for (Nodes* nodes : lists) set_nodes_for_inference(*nodes, read);
}

}  // namespace troupe::graph::importer
