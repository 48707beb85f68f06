#include <algorithm>

#include "graph/onnx/onnx_model.h"
#include "graph/onnx/wire.h"
#include "io/tensor_proto.h"
#include "troupe/inspect.h"

namespace troupe {
namespace graph::importer {
namespace {

OnnxSummary::Value declared(const onnx::ValueInfoProto& value) {
  if (!value.type().has_tensor_type()) return {value.name(), "?"};
  const auto& tensor = value.type().tensor_type();
  std::vector<ModelInput::Dimension> dimensions;
  for (const auto& axis : tensor.shape().dim())
    dimensions.push_back(
        {axis.has_dim_value() ? std::optional{axis.dim_value()} : std::nullopt, axis.dim_param()});
  const std::string sizes = tensor.has_shape() ? describe_dimensions(dimensions) : "";
  return {value.name(), io::onnx_data_type_name(tensor.elem_type()) + sizes};
}

std::vector<OnnxSummary::Parameter> listed_parameters(const OnnxModel& model) {
  std::vector<OnnxSummary::Parameter> listed(model.parameters.size());
  for (std::size_t tensor = 0; tensor < model.tensors.size(); ++tensor) {
    const std::optional<ParameterIndex> index = model.uses[tensor].parameter;
    if (!index) continue;
    const ModelParameter& parameter = model.parameters[*index];
    const std::optional<PackedType>& packed = model.tensors[tensor].packed;
    listed[*index] = {parameter.name,
                      packed ? packed->name + to_string(packed->shape) : to_string(parameter.type),
                      parameter.type.bytes(), parameter.module_paths};
  }
  return listed;
}

OnnxSummary summarize_file(std::shared_ptr<const io::InputFile> file) {
  const std::filesystem::path path = file->path();
  Unsupported unsupported;
  Source source = read_source(std::move(file), unsupported);
  OnnxModel model;
  flatten_source(source, model, unsupported);
  list_unsupported(model, unsupported);
  model.tensors = std::move(source.tensors);
  assign_parameters(model);

  OnnxSummary summary{.file = path,
                      .producer = source.message->producer_name(),
                      .opset = source.opset,
                      .parameters = listed_parameters(model),
                      .unsupported = unsupported.list()};
  for (const auto& input : source.message->graph().input()) {
    if (std::ranges::count(source.inputs, input.name(), &ModelInput::name) > 0)
      summary.inputs.push_back(declared(input));
  }
  for (const ModelInput& input : source.optional_inputs) summary.optional_inputs.push_back(input.name);
  for (const auto& output : source.message->graph().output()) summary.outputs.push_back(declared(output));
  for (const ModelNode& node : model.nodes) ++summary.operators[node.operator_type];
  return summary;
}

}  // namespace
}  // namespace graph::importer

OnnxSummary inspect_onnx(const std::filesystem::path& path) {
  auto file = std::make_shared<const io::InputFile>(path);
  try {
    return graph::importer::summarize_file(std::move(file));
  } catch (const Refusal& refusal) {
    refuse("cannot load {}: {}", quote(path.string()), refusal.what());
  }
}

}  // namespace troupe
