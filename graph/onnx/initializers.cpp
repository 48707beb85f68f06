#include "graph/onnx/initializers.h"

#include "base/elements.h"
#include "io/tensor_proto.h"

namespace troupe::graph::importer {
namespace {

/// Before it, every initializer had to be an input too.
constexpr std::int64_t unlisted_initializers_ir_version = 4;

void list_as_input(const onnx::TensorProto& tensor, onnx::GraphProto& graph) {
  onnx::ValueInfoProto& input = *graph.add_input();
  input.set_name(tensor.name());
  auto& type = *input.mutable_type()->mutable_tensor_type();
  type.set_elem_type(tensor.data_type());
  onnx::TensorShapeProto& shape = *type.mutable_shape();
  for (const std::int64_t size : tensor.dims()) shape.add_dim()->set_dim_value(size);
}

}  // namespace

void for_each_graph(onnx::GraphProto& graph, const std::function<void(onnx::GraphProto&)>& visit) {
  visit(graph);
  for (onnx::NodeProto& node : *graph.mutable_node()) {
    for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_g()) for_each_graph(*attribute.mutable_g(), visit);
    }
  }
}

Initializers::Initializers(onnx::ModelProto& model, TensorContents& contents)
    : model_(model), contents_(contents) {
  for_each_graph(*model.mutable_graph(), [&](onnx::GraphProto& graph) {
    for (const onnx::ValueInfoProto& input : graph.input()) names_.insert(input.name());
    for (onnx::TensorProto& proto : *graph.mutable_initializer()) {
      names_.insert(proto.name());
      const io::StoredTensor& stored = contents.at(&proto).contents;
      if (!stored.read || !is_floating(stored.type.element) || element_count(stored.type.shape) == 0)
        continue;
      all_.push_back(&proto);
      by_name_[proto.name()] = &proto;
    }
    for (onnx::NodeProto& node : *graph.mutable_node()) {
      nodes_.push_back(&node);
      names_.insert(node.output().begin(), node.output().end());
      for (int position = 0; position < node.input_size(); ++position)
        readings_[node.input(position)].push_back({&node, position});
    }
  });
}

onnx::TensorProto* Initializers::find(const std::string& name) const {
  const auto found = by_name_.find(name);
  return found != by_name_.end() ? found->second : nullptr;
}

const std::vector<Reading>& Initializers::readings(const std::string& value) const {
  static const std::vector<Reading> none;
  const auto found = readings_.find(value);
  return found != readings_.end() ? found->second : none;
}

std::string Initializers::unused_name(const std::string& wanted) {
  std::string name = wanted;
  for (int number = 2; !names_.insert(name).second; ++number) name = fmt::format("{}#{}", wanted, number);
  return name;
}

onnx::TensorProto* Initializers::add(const std::string& name, const io::StoredTensor& contents) {
  onnx::TensorProto* proto = model_.mutable_graph()->add_initializer();
  proto->set_name(name);
  proto->set_data_type(io::onnx_data_type(contents.type.element));
  proto->mutable_dims()->Add(contents.type.shape.begin(), contents.type.shape.end());
  if (model_.ir_version() < unlisted_initializers_ir_version) list_as_input(*proto, *model_.mutable_graph());
  contents_[proto] = {name, contents};
  all_.push_back(proto);
  return by_name_[name] = proto;
}

onnx::TensorProto* Initializers::add_copy(const std::string& name, const onnx::TensorProto* original) {
  onnx::TensorProto* copy = add(name, contents(original));
  tensor(copy).check = tensor(original).check;
  return copy;
}

}  // namespace troupe::graph::importer
