#include "models/onnx_file.h"

#include <google/protobuf/unknown_field_set.h>
#include <onnx/onnx_pb.h>

#include <algorithm>
#include <random>
#include <set>

#include "base/elements.h"
#include "base/overloaded.h"
#include "io/file.h"
#include "io/tensor_proto.h"

namespace troupe::test {
namespace {

// Fields that are newer than the oldest ONNX library that troupe builds with.
constexpr int metadata_of_node = 9;
constexpr int defaults_of_function = 11;

void add_newer_field(google::protobuf::Message& message, int number, const google::protobuf::Message& value) {
  message.GetReflection()->MutableUnknownFields(&message)->AddLengthDelimited(number,
                                                                              value.SerializeAsString());
}

std::string_view bytes_of(const Tensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.bytes().data()), tensor.bytes().size()};
}

onnx::StringStringEntryProto to_proto(const std::string& key, const std::string& value) {
  onnx::StringStringEntryProto proto;
  proto.set_key(key);
  proto.set_value(value);
  return proto;
}

onnx::TensorProto to_proto(const OnnxInitializer& initializer) {
  onnx::TensorProto proto;
  proto.set_name(initializer.name);
  proto.set_data_type(io::onnx_data_type(initializer.tensor.element()));
  for (const std::int64_t size : initializer.tensor.shape()) proto.add_dims(size);
  for (const auto& [key, value] : initializer.external_entries)
    *proto.add_external_data() = to_proto(key, value);
  if (initializer.external_entries.empty()) {
    proto.set_raw_data(std::string{bytes_of(initializer.tensor)});
  } else {
    proto.set_data_location(onnx::TensorProto::EXTERNAL);
  }
  return proto;
}

onnx::GraphProto to_proto(const OnnxGraph& graph);

onnx::AttributeProto to_proto(const std::string& name, const OnnxAttribute& attribute) {
  using Kind = onnx::AttributeProto;
  onnx::AttributeProto proto;
  proto.set_name(name);
  std::visit(
      Overloaded{
          [&](std::int64_t value) { proto.set_i(value); },
          [&](double value) { proto.set_f(static_cast<float>(value)); },
          [&](const std::string& value) { proto.set_s(value); },
          [&](const Shape& list) { proto.mutable_ints()->Add(list.begin(), list.end()); },
          [&](const std::vector<double>& list) { proto.mutable_floats()->Add(list.begin(), list.end()); },
          [&](const std::vector<std::string>& list) {
            proto.mutable_strings()->Add(list.begin(), list.end());
          },
          [&](const Tensor& tensor) { *proto.mutable_t() = to_proto(OnnxInitializer{"", tensor}); },
          [&](const std::shared_ptr<OnnxGraph>& graph) { *proto.mutable_g() = to_proto(*graph); },
          [&](const AttributeReference& reference) { proto.set_ref_attr_name(reference.name); },
      },
      attribute);
  constexpr Kind::AttributeType kinds[] = {Kind::INT,    Kind::FLOAT,  Kind::STRING,
                                           Kind::INTS,   Kind::FLOATS, Kind::STRINGS,
                                           Kind::TENSOR, Kind::GRAPH,  Kind::UNDEFINED};
  proto.set_type(kinds[attribute.index()]);
  return proto;
}

onnx::NodeProto to_proto(const OnnxNode& node) {
  onnx::NodeProto proto;
  proto.set_op_type(node.type);
  proto.set_name(node.name);
  proto.set_domain(node.domain);
  for (const std::string& input : node.inputs) proto.add_input(input);
  for (const std::string& output : node.outputs) proto.add_output(output);
  for (const auto& [name, attribute] : node.attributes) *proto.add_attribute() = to_proto(name, attribute);
  for (const auto& [key, value] : node.metadata)
    add_newer_field(proto, metadata_of_node, to_proto(key, value));
  return proto;
}

onnx::ValueInfoProto to_proto(const OnnxInput& input) {
  onnx::ValueInfoProto proto;
  proto.set_name(input.name);
  auto& type = *proto.mutable_type()->mutable_tensor_type();
  type.set_elem_type(io::onnx_data_type(input.element));
  auto& shape = *type.mutable_shape();
  for (const OnnxDimension& dimension : input.dimensions) {
    std::visit(Overloaded{[&](std::int64_t size) { shape.add_dim()->set_dim_value(size); },
                          [&](const std::string& label) { shape.add_dim()->set_dim_param(label); }},
               dimension);
  }
  return proto;
}

onnx::GraphProto to_proto(const OnnxGraph& graph) {
  onnx::GraphProto proto;
  proto.set_name("graph");
  for (const OnnxInput& input : graph.inputs) *proto.add_input() = to_proto(input);
  for (const OnnxInitializer& initializer : graph.initializers)
    *proto.add_initializer() = to_proto(initializer);
  for (const OnnxNode& node : graph.nodes) *proto.add_node() = to_proto(node);
  for (const std::string& output : graph.outputs) proto.add_output()->set_name(output);
  for (const OnnxInput& output : graph.typed_outputs) *proto.add_output() = to_proto(output);
  return proto;
}

onnx::FunctionProto to_proto(const OnnxFunction& function, std::int64_t opset) {
  onnx::FunctionProto proto;
  proto.set_domain(function.domain);
  proto.set_name(function.name);
  proto.add_opset_import()->set_version(opset);
  for (const OnnxInput& input : function.body.inputs) proto.add_input(input.name);
  for (const OnnxNode& node : function.body.nodes) *proto.add_node() = to_proto(node);
  for (const std::string& output : function.body.outputs) proto.add_output(output);
  for (const auto& [name, value] : function.defaults) {
    add_newer_field(proto, defaults_of_function, to_proto(name, value));
  }
  return proto;
}

OnnxGraph with_external_data(OnnxGraph graph, const std::filesystem::path& folder,
                             const std::string& location) {
  std::string data;
  for (OnnxInitializer& initializer : graph.initializers) {
    if (!is_floating(initializer.tensor.element())) continue;
    initializer.external_entries = {{"location", location},
                                    {"offset", std::to_string(data.size())},
                                    {"length", std::to_string(initializer.tensor.bytes().size())}};
    data += bytes_of(initializer.tensor);
  }
  io::write_file(folder / location, data);
  return graph;
}

}  // namespace

std::string OnnxGraph::input(std::string name, ElementType element, std::vector<OnnxDimension> dimensions) {
  return inputs.emplace_back(OnnxInput{std::move(name), element, std::move(dimensions)}).name;
}

std::string OnnxGraph::initializer(std::string name, Tensor tensor) {
  return initializers.emplace_back(OnnxInitializer{std::move(name), std::move(tensor)}).name;
}

std::string OnnxGraph::constant(Tensor tensor) {
  return node("Constant", {}, {{"value", std::move(tensor)}});
}
std::string OnnxGraph::integers(const Shape& list) { return constant(Tensor::of({std::ssize(list)}, list)); }
std::string OnnxGraph::number(float scalar) { return constant(Tensor::of<float>({}, {scalar})); }

std::string OnnxGraph::node(const std::string& type, std::vector<std::string> operands,
                            OnnxAttributes attributes, std::string name) {
  if (name.empty()) name = type + '_' + std::to_string(nodes.size());
  nodes.push_back({type, std::move(operands), {name + ".out"}, std::move(attributes), name});
  return name + ".out";
}

void OnnxGraph::output(const std::string& name, const std::string& value) {
  for (OnnxNode& each : nodes) {
    std::ranges::replace(each.inputs, value, name);
    std::ranges::replace(each.outputs, value, name);
  }
  outputs.push_back(name);
}

std::filesystem::path OnnxFile::save(const std::filesystem::path& path) const {
  onnx::ModelProto proto;
  proto.set_ir_version(10);
  proto.set_producer_name(producer);
  proto.add_opset_import()->set_version(opset);
  const OnnxGraph& graph = *this;
  *proto.mutable_graph() =
      to_proto(data_file.empty() ? graph : with_external_data(graph, path.parent_path(), data_file));
  std::set<std::string> domains;
  for (const OnnxFunction& function : functions) {
    *proto.add_functions() = to_proto(function, opset);
    if (!domains.insert(function.domain).second) continue;
    onnx::OperatorSetIdProto& import = *proto.add_opset_import();
    import.set_domain(function.domain);
    import.set_version(1);
  }
  io::write_file(path, proto.SerializeAsString());
  return path;
}

Tensor random_floats(const Shape& shape, std::uint64_t seed, float scale) {
  std::mt19937_64 generator{seed};
  Tensor tensor{{ElementType::float32, shape}};
  for (float& value : tensor.values<float>())
    value = (static_cast<float>(generator() >> 40U) * 0x1p-23F - 1) * scale;
  return tensor;
}

Tensor random_integers(const Shape& shape, std::uint64_t seed, std::int64_t bound) {
  std::mt19937_64 generator{seed};
  Tensor tensor{{ElementType::int64, shape}};
  for (std::int64_t& value : tensor.values<std::int64_t>())
    value = static_cast<std::int64_t>(generator() % bound);
  return tensor;
}

}  // namespace troupe::test
