#include "graph/onnx/stages.h"

#include <google/protobuf/unknown_field_set.h>

#include <algorithm>

#include "base/log.h"
#include "graph/onnx/wire.h"

namespace troupe::graph::importer {
namespace {

using google::protobuf::UnknownField;
using google::protobuf::UnknownFieldSet;

constexpr std::int64_t annotated_ir_version = 11;
constexpr const char* own_configuration = "troupe";

constexpr int model_configurations_field = 26;
constexpr int node_configurations_field = 10;

// Within those.
constexpr int configuration_name_field = 1;
constexpr int device_count_field = 2;
constexpr int device_name_field = 3;
constexpr int pipeline_stage_field = 3;

const UnknownField* find_field(const UnknownFieldSet& fields, int number, UnknownField::Type type) {
  for (int index = fields.field_count(); index-- > 0;) {
    if (fields.field(index).number() == number && fields.field(index).type() == type)
      return &fields.field(index);
  }
  return nullptr;
}

bool is_own_configuration(const std::string& bytes) {
  UnknownFieldSet fields;
  if (!fields.ParseFromString(bytes)) return false;
  const UnknownField* name =
      find_field(fields, configuration_name_field, UnknownField::TYPE_LENGTH_DELIMITED);
  return name != nullptr && name->length_delimited() == own_configuration;
}

/// Keeps other tools' configurations, and starts troupe's anew after them.
template <class Fill>
void set_configuration(google::protobuf::Message& message, int number, Fill fill) {
  std::vector<std::string> configurations = newer_field(message, number);
  std::erase_if(configurations, is_own_configuration);
  UnknownFieldSet own;
  own.AddLengthDelimited(configuration_name_field, own_configuration);
  fill(own);
  own.SerializeToString(&configurations.emplace_back());

  if (const auto* known = message.GetDescriptor()->FindFieldByNumber(number))
    message.GetReflection()->ClearField(&message, known);
  UnknownFieldSet& unknown = *message.GetReflection()->MutableUnknownFields(&message);
  unknown.DeleteByNumber(number);
  for (const std::string& bytes : configurations) unknown.AddLengthDelimited(number, bytes);
}

void annotate_graph(const onnx::GraphProto& original, const std::map<const onnx::NodeProto*, int>& stages,
                    onnx::GraphProto& copy) {
  for (int index = 0; index < original.node_size(); ++index) {
    const onnx::NodeProto& node = original.node(index);
    onnx::NodeProto& node_copy = *copy.mutable_node(index);
    if (const auto found = stages.find(&node); found != stages.end()) {
      set_configuration(node_copy, node_configurations_field, [&](UnknownFieldSet& fields) {
        fields.AddVarint(pipeline_stage_field, found->second);
      });
    }
    for (int attribute = 0; attribute < node.attribute_size(); ++attribute) {
      if (node.attribute(attribute).has_g())
        annotate_graph(node.attribute(attribute).g(), stages,
                       *node_copy.mutable_attribute(attribute)->mutable_g());
    }
  }
}

}  // namespace

std::optional<std::int64_t> stage_of(const onnx::NodeProto& node) {
  std::optional<std::int64_t> stage;
  for (const std::string& bytes : newer_field(node, node_configurations_field)) {
    UnknownFieldSet fields;
    if (!fields.ParseFromString(bytes))
      refuse("the device configuration of node {} is damaged", quote(node.name()));
    if (const UnknownField* field = find_field(fields, pipeline_stage_field, UnknownField::TYPE_VARINT))
      stage = static_cast<std::int64_t>(field->varint());
  }
  return stage;
}

void group_by_stage(std::vector<SourceNode>& nodes) {
  std::map<const onnx::NodeProto*, std::optional<std::int64_t>> stages;
  std::optional<std::int64_t> latest;
  for (const SourceNode& node : nodes) {
    if (const auto own = stage_of(*node.message)) latest = own;
    if (latest) stages[node.message] = latest;
  }
  if (!stages.empty())
    std::ranges::stable_sort(nodes, {}, [&](const SourceNode& node) { return stages[node.message]; });
}

std::vector<Origin> annotated_cuts(const OnnxModel& model) {
  std::vector<Origin> cuts;
  std::optional<std::int64_t> highest;
  for (Origin node = 0; node < std::ssize(model.steps); ++node) {
    const onnx::NodeProto* message = model.steps[node].message;
    const std::optional<std::int64_t> stage = message != nullptr ? stage_of(*message) : std::nullopt;
    if (!stage || stage == highest) continue;
    if (stage < highest) {
      log::warning(
          "node {} is annotated with stage {} but must run after stage {}, so the annotations are ignored",
          quote(model.nodes[node].name), *stage, *highest);
      return {};
    }
    // Nodes with no annotation before a first one of stage 1 or more are a stage of their own.
    if (highest || (node > 0 && *stage > 0)) cuts.push_back(node);
    highest = stage;
  }
  return cuts;
}

void annotate_stages(const OnnxModel& model, const StageAnnotation& annotation, onnx::ModelProto& copy) {
  std::map<const onnx::NodeProto*, int> stages;
  for (std::size_t node = 0; node < model.steps.size(); ++node) {
    const auto [entry, added] = stages.try_emplace(model.steps[node].message, annotation.stage_of_node[node]);
    if (!added && entry->second != annotation.stage_of_node[node] &&
        annotation.stage_of_node[node] != annotation.stage_of_node[node - 1]) {
      log::warning("the cut at {} lies inside a function, so its annotation moves to after the call",
                   quote(model.nodes[node].name));
    }
  }
  annotate_graph(model.message->graph(), stages, *copy.mutable_graph());
  set_configuration(copy, model_configurations_field, [&](UnknownFieldSet& fields) {
    fields.AddVarint(device_count_field, annotation.devices.size());
    for (const std::string& name : annotation.devices) fields.AddLengthDelimited(device_name_field, name);
  });
  copy.set_ir_version(std::max(copy.ir_version(), annotated_ir_version));
}

}  // namespace troupe::graph::importer
