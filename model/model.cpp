#include "troupe/model.h"

#include "base/errors.h"
#include "base/lists.h"
#include "base/text.h"
#include "io/peft_folder.h"
#include "model/export.h"
#include "model/file_guard.h"
#include "model/formula_stage.h"

namespace troupe {
namespace {

void add_stage(modeling::ModelDefinition& definition, const Wiring& wiring,
               const std::function<std::shared_ptr<const modeling::StageDefinition>(Wiring)>& make) {
  for (const auto& stage : definition.stages) {
    if (stage->wiring.name == wiring.name) refuse("the model has a stage {} already", quote(wiring.name));
  }
  modeling::with_stage_context(wiring, [&] {
    std::shared_ptr<const modeling::StageDefinition> stage = make(wiring);
    if (stage->wiring.outputs.empty()) refuse("it has no outputs, so nothing would run it");
    definition.stages.push_back(std::move(stage));
  });
}

}  // namespace

Model::Model() : definition_(std::make_shared<modeling::ModelDefinition>()) {}

Model::Model(const std::filesystem::path& onnx_file, const OnnxOptions& options) : Model() {
  add({}, onnx_file, options);
  edit().title = onnx_file.string();
  edit().onnx_options = options;
}

modeling::ModelDefinition& Model::edit() {
  const auto copy = std::make_shared<modeling::ModelDefinition>(*definition_);
  definition_ = copy;
  return *copy;
}

Model& Model::input(std::string name, ElementType element, const Shape& shape) {
  std::vector<graph::ModelInput::Dimension> dimensions;
  for (const std::int64_t size : shape) {
    if (size < any_size) refuse("the input {} cannot have the shape {}", quote(name), to_string(shape));
    dimensions.push_back({size == any_size ? std::nullopt : std::optional{size}});
  }
  edit().inputs.push_back({std::move(name), element, std::move(dimensions)});
  return *this;
}

Model& Model::add(const Wiring& wiring, const std::filesystem::path& onnx_file, const OnnxOptions& options) {
  graph::LoadOptions loading;
  if (!options.inference_only) loading = {options.tie_copies, options.tie, options.untie};
  loading.lora = options.lora;
  loading.adapter = options.adapter;
  loading.quantize = options.quantize;
  loading.weights = options.weights;
  add_stage(edit(), wiring, [&](Wiring own) {
    return modeling::make_onnx_stage(std::move(own), graph::load_onnx(onnx_file, loading));
  });
  edit().is_inference_only |= options.inference_only;
  edit().onnx_files.push_back(std::filesystem::absolute(onnx_file));
  for (const std::string& file : options.weights.files) edit().weight_files.emplace_back(file);
  if (!options.adapter.empty()) edit().weight_files.push_back(options.adapter / io::peft_weights_file);
  return *this;
}

Model& Model::add(const Wiring& wiring, std::shared_ptr<Stage> stage) {
  add_stage(edit(), wiring,
            [&](Wiring own) { return modeling::make_custom_stage(std::move(own), std::move(stage)); });
  return *this;
}

std::vector<Expression> Model::inputs_of(const Wiring& wiring, std::size_t count) {
  if (wiring.inputs.size() != count) {
    refuse("stage {} is wired to {}, but its function takes {}", quote(wiring.name),
           counted(wiring.inputs.size(), "input"), count);
  }
  return transformed(wiring.inputs,
                     [](const std::string& name) { return modeling::make_expression(graph::Input{name}); });
}

Model& Model::add_expressions(const Wiring& wiring, const std::vector<Expression>& outputs) {
  add_stage(edit(), wiring,
            [&](Wiring own) { return std::make_shared<modeling::FormulaStage>(std::move(own), outputs); });
  return *this;
}

Tensor Model::weight(const std::string& name) const {
  std::vector<std::string> names;
  for (const modeling::ComposedModel composed{*definition_, false};
       const graph::ModelParameter& parameter : composed.parameters) {
    if (parameter.name == name) return io::load({parameter.type, parameter.read});
    if (parameter.learnable) names.push_back(parameter.name);
  }
  refuse("the model has no weight {}; it has {}", quote(name), quote_all(names));
}

void Model::save(const std::filesystem::path& onnx_file, const std::vector<std::string>& stages) const {
  modeling::FileGuard{}.reads_models(definition_->onnx_files).writes_model("the model", onnx_file).check();
  modeling::save_model(modeling::ComposedModel{*definition_, false}, onnx_file, stages, {}, nullptr);
}

Model modeling::ModelDefinition::with_weights(Model model, Tensors weights) {
  weights.merge(Tensors{of(model).trained});
  model.edit().trained = std::move(weights);
  return model;
}

}  // namespace troupe
