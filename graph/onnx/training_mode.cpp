// Undoes what PyTorch's newer exporter does to a graph for the sake of inference.

#include <algorithm>

#include "graph/onnx/copies.h"
#include "graph/onnx/equality.h"
#include "graph/onnx/module_paths.h"
#include "graph/onnx/torch_metadata.h"
#include "graph/onnx/wire.h"
#include "io/sources.h"

namespace troupe::graph::importer {
namespace {

std::int64_t integer_attribute(const onnx::NodeProto& node, std::string_view name, std::int64_t fallback) {
  const auto found = std::ranges::find(node.attribute(), name, &onnx::AttributeProto::name);
  return found != node.attribute().end() ? found->i() : fallback;
}

std::optional<std::int64_t> feature_count(const onnx::NodeProto& node, const Shape& weight) {
  if (weight.size() < 2) return std::nullopt;
  if (node.op_type() == "Gemm") return weight[integer_attribute(node, "transB", 0) != 0 ? 0 : 1];
  if (node.op_type() == "Conv") return weight[0];
  const std::int64_t groups = integer_attribute(node, "group", 1);
  return groups >= 1 && groups <= weight[0] ? std::optional{weight[1] * groups} : std::nullopt;
}

void restore_bias(onnx::NodeProto& node, const SignatureEntry& bias, Initializers& initializers) {
  const onnx::TensorProto* weight = initializers.find(node.input(1));
  if (weight == nullptr) return;
  const TensorType weight_type = initializers.contents(weight).type;
  const std::optional<std::int64_t> features = feature_count(node, weight_type.shape);
  if (!features) return;
  const TensorType type{weight_type.element, {*features}};
  // It is still there if it is all that remains of several zero vectors, or if the module is called twice.
  const onnx::TensorProto* stored = initializers.find(bias.target);
  if (stored == nullptr)
    stored = initializers.add(initializers.unused_name(bias.target), {type, io::read_zeros});
  const io::StoredTensor& contents = initializers.contents(stored);
  if (contents.type == type && is_uniform(contents) &&
      fingerprint_of(contents)->second.find_first_not_of('\0') == std::string::npos) {
    node.add_input(stored->name());
  }
}

void restore_batch_statistics(onnx::NodeProto& node, Initializers& initializers) {
  const auto mode =
      std::ranges::find(*node.mutable_attribute(), "training_mode", &onnx::AttributeProto::name);
  if (mode == node.mutable_attribute()->end() || node.output_size() != 1) return;
  mode->set_i(1);
  for (const char* statistic : {"/mean", "/variance"})
    node.add_output(initializers.unused_name(node.output(0) + statistic));
}

/// The optimizer writes a Split of a parameter anew, with no metadata, and then merges those of equal ones.
/// This gives each module that reads the parts its own nodes again, and marks them as that module's.
class SplitSeparator {
 public:
  explicit SplitSeparator(Initializers& initializers)
      : initializers_(initializers), nodes_(*initializers.model().mutable_graph()->mutable_node()) {}

  void run(const GraphSignature& signature) {
    for (place_ = 0; place_ < nodes_.size(); ++place_) {
      onnx::NodeProto& node = nodes_[place_];
      const bool is_split = node.op_type() == "Split" && node.input_size() > 0 &&
                            signature.target(node.input(0)) != nullptr && !fx_call_of(node);
      const bool turns_part = node.op_type() == "Transpose" && node.input_size() == 1 &&
                              parts_.contains(node.input(0)) &&
                              parts_.at(node.input(0)).first->op_type() == "Split";
      if ((is_split || turns_part) && std::ranges::none_of(node.attribute(), holds_tensors)) {
        originals_[&node] = node;
        for (int output = 0; output < node.output_size(); ++output)
          parts_[node.output(output)] = {&node, output};
      } else {
        redirect(node, node);
      }
    }
  }

 private:
  static bool holds_tensors(const onnx::AttributeProto& attribute) {
    return attribute.has_t() || attribute.has_g() || attribute.has_sparse_tensor() ||
           attribute.tensors_size() > 0 || attribute.graphs_size() > 0 || attribute.sparse_tensors_size() > 0;
  }

  void redirect(onnx::NodeProto& node, const onnx::NodeProto& reader) {
    for (std::string& input : *node.mutable_input()) {
      const auto part = parts_.find(input);
      if (part != parts_.end() && !input.empty())
        input = version_for(part->second.first, reader).output(part->second.second);
    }
  }

  /// The first module keeps the node itself.
  const onnx::NodeProto& version_for(onnx::NodeProto* shared, const onnx::NodeProto& reader) {
    const bool is_taken = versions_.contains(shared);
    onnx::NodeProto*& version = versions_[shared][module_path_of(reader)];
    if (version != nullptr) return *version;
    version = is_taken ? nodes_.Add() : shared;
    if (is_taken) {
      *version = originals_.at(shared);
      if (version->has_name())
        version->set_name(initializers_.unused_name(version->name() + '/' + module_path_of(reader)));
      for (std::string& output : *version->mutable_output()) output = initializers_.unused_name(output);
    }
    if (shared->op_type() == "Split") {
      if (const auto scopes = metadata_of(reader, node_metadata_field, "namespace"))
        add_metadata(*version, node_metadata_field, "namespace", *scopes);
    } else {
      redirect(*version, reader);
    }
    if (is_taken) move_before_reader(version);
    return *version;
  }

  void move_before_reader(const onnx::NodeProto* node) {
    const auto found = std::find(nodes_.pointer_begin() + place_, nodes_.pointer_end(), node);
    std::rotate(nodes_.pointer_begin() + place_++, found, found + 1);
  }

  Initializers& initializers_;
  google::protobuf::RepeatedPtrField<onnx::NodeProto>& nodes_;
  int place_ = 0;  ///< Of the reader.
  std::map<std::string, std::pair<onnx::NodeProto*, int>> parts_;
  std::map<const onnx::NodeProto*, onnx::NodeProto> originals_;
  std::map<const onnx::NodeProto*, std::map<std::string, onnx::NodeProto*>> versions_;  ///< By module path.
};

}  // namespace

void restore_for_training(Initializers& initializers) {
  const GraphSignature signature{initializers.model().graph()};
  std::map<std::string, std::vector<onnx::NodeProto*>> calls;
  for (onnx::NodeProto* node : initializers.nodes()) {
    if (const std::optional<FxCall> fx = fx_call_of(*node)) calls[fx->name].push_back(node);
  }
  for (const auto& [name, nodes] : calls) {
    const FxCall fx = *fx_call_of(*nodes.front());
    const SignatureEntry* bias = signature.placeholder(fx.bias().erase(0, 1));
    const bool lacks_bias = bias != nullptr && bias->is_parameter &&
                            std::ranges::count(nodes, "Add", &onnx::NodeProto::op_type) == 0;
    for (onnx::NodeProto* node : nodes) {
      if (lacks_bias && has_optional_bias(*node) && node->input_size() == 2)
        restore_bias(*node, *bias, initializers);
      if (node->op_type() == "BatchNormalization" && fx.uses_batch_statistics())
        restore_batch_statistics(*node, initializers);
    }
  }
  SplitSeparator{initializers}.run(signature);
}

}  // namespace troupe::graph::importer
