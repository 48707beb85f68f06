#include "graph/onnx/source.h"

#include <charconv>
#include <unordered_set>

#include "graph/onnx/data_files.h"
#include "graph/onnx/limits.h"
#include "graph/onnx/module_paths.h"
#include "graph/onnx/sharing.h"
#include "graph/onnx/stages.h"
#include "graph/onnx/wire.h"
#include "io/catalog.h"
#include "io/conversion.h"
#include "io/sources.h"
#include "io/tensor_proto.h"

namespace troupe::graph::importer {
namespace {

using google::protobuf::RepeatedPtrField;

// Fields that are newer than the oldest ONNX library that troupe builds with.
constexpr int node_overload_field = 8;
constexpr int function_defaults_field = 11;
constexpr int function_overload_field = 13;

std::string newer_text(const google::protobuf::Message& message, int number) {
  const std::vector<std::string> values = newer_field(message, number);
  return values.empty() ? "" : values.back();
}

std::string domain_of(const std::string& domain) { return domain == "ai.onnx" ? "" : domain; }

std::int64_t opset_of(const RepeatedPtrField<onnx::OperatorSetIdProto>& imports, std::int64_t fallback) {
  for (const auto& entry : imports) {
    if (domain_of(entry.domain()).empty()) return entry.version();
  }
  return fallback;
}

std::optional<std::string> external_entry(const onnx::TensorProto& tensor, std::string_view key) {
  for (const auto& entry : tensor.external_data()) {
    if (entry.key() == key) return entry.value();
  }
  return std::nullopt;
}

std::size_t external_number(const onnx::TensorProto& tensor, std::string_view key, std::size_t fallback) {
  const std::string text = external_entry(tensor, key).value_or("");
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), fallback);
  if (!text.empty() && (error != std::errc{} || end != text.data() + text.size())) {
    refuse("the tensor {} has the {} {}, which is not a number of bytes", quote(tensor.name()), key,
           quote(text));
  }
  return fallback;
}

void require_size(const SourceTensor& tensor, std::size_t size) {
  const TensorType& type = tensor.contents.type;
  if (size != type.bytes().count()) {
    refuse("the tensor {} has {} bytes, but {} takes {}", quote(tensor.name), size, to_string(type),
           type.bytes().count());
  }
}

void drop_elements(onnx::TensorProto& tensor) {
  tensor.clear_raw_data();
  tensor.clear_float_data();
  tensor.clear_double_data();
  tensor.clear_int32_data();
  tensor.clear_int64_data();
  tensor.clear_uint64_data();
  tensor.clear_external_data();
  tensor.clear_data_location();
  // Clearing keeps the memory; a copy does not.
  onnx::TensorProto{tensor}.Swap(&tensor);
}

/// The bytes of a tensor whose elements are narrower, as a tensor. Nothing for any other type.
std::optional<onnx::TensorProto> as_bytes(const onnx::TensorProto& proto, std::optional<PackedType>& packed) {
  const std::string name = io::onnx_data_type_name(proto.data_type());
  const bool is_signed = name == "int4" || name == "int2";
  if (!is_signed && name != "uint4" && name != "uint2") return std::nullopt;
  onnx::TensorProto bytes = proto;
  bytes.set_data_type(is_signed ? onnx::TensorProto::INT8 : onnx::TensorProto::UINT8);
  packed = {name, name.back() == '4' ? 2 : 4, io::type_of(bytes).shape};
  const Shape& shape = packed->shape;
  if (!shape.empty() && shape.back() % packed->packing == 0) {
    bytes.set_dims(bytes.dims_size() - 1, shape.back() / packed->packing);
  } else {
    bytes.clear_dims();
    bytes.add_dims(divide_up<std::int64_t>(element_count(shape), packed->packing));
  }
  return bytes;
}

class Reader {
 public:
  Reader(std::shared_ptr<const io::InputFile> file, Unsupported& unsupported)
      : file_(std::move(file)), data_files_(file_->path()), unsupported_(unsupported) {}

  Source read(const LoadOptions& options) && {
    for (const std::string& file : options.weights.files) weights_.add(io::open_tensors(file));
    for (const auto& [name, tensor] : options.weights.tensors)
      weights_.add(name, [given = tensor] { return io::stored(given.to_host()); }, "the options");
    has_weights_ = !weights_.names().empty();
    const auto message = std::make_shared<onnx::ModelProto>();
    extents_ = parse_around_weights(*file_, *message);
    if (message->opset_import().empty())
      refuse("it names no opset, so it is truncated or older than ONNX 1.0");
    TensorContents contents;
    for (onnx::TensorProto* tensor : tensors_of(*message)) {
      contents.emplace(tensor, tensor_of(*tensor));
      drop_elements(*tensor);
    }
    source_.ties_are_settled = settle_sharing(*message, contents, options);
    for (const onnx::TensorProto* tensor : tensors_of(*message))
      indices_.emplace(tensor, add_tensor(std::move(contents.at(tensor))));
    source_.message = message;
    source_.opset = opset_of(message->opset_import(), opset_max);
    source_.graph = graph_of(message->graph());
    sort_nodes(source_.graph, source_.tensors);
    read_interface(message->graph());
    for (const auto& function : message->functions()) add_function(function);
    return std::move(source_);
  }

 private:
  TensorIndex add_tensor(SourceTensor tensor) {
    source_.tensors.push_back(std::move(tensor));
    return TensorIndex{source_.tensors.size() - 1};
  }

  SourceTensor tensor_of(const onnx::TensorProto& proto) {
    SourceTensor tensor{proto.name()};
    const std::optional<onnx::TensorProto> bytes = as_bytes(proto, tensor.packed);
    if (!bytes && !io::element_type_from_onnx(proto.data_type())) {
      unsupported_.add("the element type " + io::onnx_data_type_name(proto.data_type()), proto.name());
    } else if (proto.dims_size() > rank_max) {
      unsupported_.add(fmt::format("a rank above {}", rank_max), proto.name());
    } else {
      const onnx::TensorProto& described = bytes ? *bytes : proto;
      tensor.contents.type = io::type_of(described);
      locate(tensor, described, extents_.find(&proto));
      tensor.contents = io::with_clean_booleans(std::move(tensor.contents));
    }
    return tensor;
  }

  void locate(SourceTensor& tensor, const onnx::TensorProto& proto, Extents::const_iterator extent) {
    if (extent != extents_.end()) {
      require_size(tensor, extent->second.size);
      tensor.contents.read = io::file_source(file_, extent->second.offset);
    } else if (proto.data_location() == onnx::TensorProto::EXTERNAL && has_weights_) {
      const io::StoredTensor given = weights_.at(external_entry(proto, "location").value_or(""));
      if (given.type.shape != tensor.contents.type.shape)
        refuse("the tensor {} is {}, but {} is {}", quote(tensor.name), to_string(tensor.contents.type),
               given.origin, to_string(given.type));
      tensor.contents = io::converted(given, tensor.contents.type.element);
    } else if (proto.data_location() == onnx::TensorProto::EXTERNAL) {
      const std::size_t size = tensor.contents.type.bytes().count();
      // ONNX Runtime takes a length of 0 as one that is left out.
      if (const std::size_t length = external_number(proto, "length", 0); length != 0)
        require_size(tensor, length);
      const std::string location = external_entry(proto, "location").value_or("");
      if (location.empty()) refuse("the external tensor {} names no file", quote(tensor.name));
      const auto file = data_files_.at(location);
      const std::size_t start = external_number(proto, "offset", 0);
      if (start + size < start) refuse("the offset of the tensor {} overflows", quote(tensor.name));
      tensor.contents.read = [file, start](auto offset, auto part) {
        file->open()->read(start + offset, part);
      };
      tensor.check = [file, start, size] { file->open()->require(start, size); };
    } else {
      tensor.contents = io::stored(io::decode(proto));
    }
  }

  TensorIndex index_of(const onnx::TensorProto& tensor) {
    // A function's default attributes are parsed late, and are saved as they came.
    const auto known = indices_.find(&tensor);
    return known != indices_.end() ? known->second : add_tensor(tensor_of(tensor));
  }

  Attribute attribute_of(const onnx::AttributeProto& proto) {
    using Kind = onnx::AttributeProto;
    if (!proto.ref_attr_name().empty()) return Reference{proto.ref_attr_name()};
    switch (proto.type()) {
      case Kind::INT: return proto.i();
      case Kind::FLOAT: return double{proto.f()};
      case Kind::STRING: return proto.s();
      case Kind::INTS: return Shape(proto.ints().begin(), proto.ints().end());
      case Kind::FLOATS: return std::vector<double>(proto.floats().begin(), proto.floats().end());
      case Kind::STRINGS: return std::vector<std::string>(proto.strings().begin(), proto.strings().end());
      case Kind::TENSOR: return index_of(proto.t());
      case Kind::GRAPH: return std::make_shared<SourceGraph>(graph_of(proto.g()));
      default: return {};
    }
  }

  std::vector<SourceNode> nodes_of(const RepeatedPtrField<onnx::NodeProto>& protos) {
    std::vector<SourceNode> nodes;
    for (const auto& proto : protos) {
      SourceNode node{.name = proto.name(),
                      .domain = domain_of(proto.domain()),
                      .operator_type = proto.op_type(),
                      .overload = newer_text(proto, node_overload_field),
                      .module_path = module_path_of(proto),
                      .inputs = {proto.input().begin(), proto.input().end()},
                      .outputs = {proto.output().begin(), proto.output().end()},
                      .message = &proto};
      for (const auto& attribute : proto.attribute())
        node.attributes[attribute.name()] = attribute_of(attribute);
      nodes.push_back(std::move(node));
    }
    return nodes;
  }

  static std::optional<TensorType> declared_type(const onnx::TypeProto::Tensor& declared) {
    const std::optional<ElementType> element = io::element_type_from_onnx(declared.elem_type());
    if (!element || declared.shape().dim_size() >= rank_max) return std::nullopt;
    TensorType type{*element, {}};
    for (const auto& dimension : declared.shape().dim())
      type.shape.push_back(std::clamp<std::int64_t>(dimension.dim_value(), 0, extent_max));
    return type;
  }

  SourceGraph graph_of(const onnx::GraphProto& proto) {
    SourceGraph graph{.nodes = nodes_of(proto.node())};
    group_by_stage(graph.nodes);
    for (const auto& input : proto.input()) graph.inputs.push_back(input.name());
    for (const auto& output : proto.output()) {
      graph.outputs.push_back(output.name());
      graph.output_types.push_back(declared_type(output.type().tensor_type()));
    }
    for (const auto& tensor : proto.initializer()) graph.initializers.push_back(index_of(tensor));
    for (const auto& sparse : proto.sparse_initializer()) {
      unsupported_.add("a sparse initializer", sparse.values().name());
    }
    return graph;
  }

  void add_function(const onnx::FunctionProto& proto) {
    SourceFunction function{.body = {.inputs = {proto.input().begin(), proto.input().end()},
                                     .outputs = {proto.output().begin(), proto.output().end()},
                                     .nodes = nodes_of(proto.node())},
                            .opset = opset_of(proto.opset_import(), source_.opset)};
    for (const std::string& bytes : newer_field(proto, function_defaults_field)) {
      onnx::AttributeProto attribute;
      if (!attribute.ParseFromString(bytes)) refuse("the function {} is damaged", quote(proto.name()));
      function.defaults[attribute.name()] = attribute_of(attribute);
    }
    sort_nodes(function.body, source_.tensors);
    source_.functions[{domain_of(proto.domain()), proto.name(), newer_text(proto, function_overload_field)}] =
        std::move(function);
  }

  ElementType element_of(const onnx::ValueInfoProto& value) {
    if (value.type().value_case() != onnx::TypeProto::VALUE_NOT_SET && !value.type().has_tensor_type()) {
      unsupported_.add("a value that is not a dense tensor", value.name());
      return {};
    }
    const std::int32_t type = value.type().tensor_type().elem_type();
    const std::optional<ElementType> element = io::element_type_from_onnx(type);
    if (!element) unsupported_.add("the element type " + io::onnx_data_type_name(type), value.name());
    return element.value_or(ElementType{});
  }

  ModelInput input_of(const onnx::ValueInfoProto& value, ElementType element) {
    ModelInput input{value.name(), element};
    if (!value.type().tensor_type().has_shape()) return input;
    input.dimensions.emplace();
    for (const auto& dimension : value.type().tensor_type().shape().dim()) {
      const bool fixed = dimension.has_dim_value() && dimension.dim_value() >= 0;
      input.dimensions->push_back(
          {fixed ? std::optional{dimension.dim_value()} : std::nullopt, dimension.dim_param()});
    }
    if (std::ssize(*input.dimensions) > rank_max) {
      unsupported_.add(fmt::format("a rank above {}", rank_max), value.name());
    }
    return input;
  }

  /// The default decides the element type, so that the declaration need not.
  void add_optional_input(const onnx::ValueInfoProto& value, const SourceTensor& stand_in) {
    if (stand_in.packed || !stand_in.contents.read) return;
    source_.optional_inputs.push_back(input_of(value, stand_in.contents.type.element));
  }

  void read_interface(const onnx::GraphProto& graph) {
    std::unordered_map<std::string, TensorIndex> defaults;
    for (const auto& tensor : graph.initializer()) defaults[tensor.name()] = index_of(tensor);
    std::unordered_set<std::string> seen;
    for (const auto& input : graph.input()) {
      if (!seen.insert(input.name()).second) continue;
      if (const auto found = defaults.find(input.name()); found != defaults.end()) {
        add_optional_input(input, source_.tensors[found->second]);
      } else {
        source_.inputs.push_back(input_of(input, element_of(input)));
      }
    }
  }

  std::shared_ptr<const io::InputFile> file_;
  DataFiles data_files_;
  io::Catalog weights_;
  bool has_weights_ = false;
  Unsupported& unsupported_;
  Extents extents_;
  std::unordered_map<const onnx::TensorProto*, TensorIndex> indices_;
  Source source_;
};

}  // namespace

Source read_source(std::shared_ptr<const io::InputFile> file, Unsupported& unsupported,
                   const LoadOptions& options) {
  return Reader{std::move(file), unsupported}.read(options);
}

}  // namespace troupe::graph::importer
