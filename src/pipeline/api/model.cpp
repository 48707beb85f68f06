#include "troupe/model.h"

#include "base/errors.h"
#include "base/text.h"
#include "pipeline/api/export.h"
#include "pipeline/api/formula_body.h"

namespace troupe {
namespace {

void add_body(api::Definition& definition, const Wiring& wiring,
              const std::function<std::shared_ptr<const api::Body>(Wiring)>& make) {
  for (const auto& body : definition.bodies) {
    if (body->wiring.name == wiring.name) refuse("the model has a stage {} already", quote(wiring.name));
  }
  api::blaming_stage(wiring, [&] {
    std::shared_ptr<const api::Body> body = make(wiring);
    if (body->wiring.outputs.empty()) refuse("it has no outputs, so nothing would run it");
    definition.bodies.push_back(std::move(body));
  });
}

}  // namespace

Model::Model() : definition_(std::make_shared<api::Definition>()) {}

Model::Model(const std::filesystem::path& onnx_file, const OnnxOptions& options) : Model() {
  add({}, onnx_file, options);
}

api::Definition& Model::edit() {
  const auto copy = std::make_shared<api::Definition>(*definition_);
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
  add_body(edit(), wiring, [&](Wiring own) {
    return api::make_onnx_body(std::move(own),
                               graph::load_onnx(onnx_file, {options.tie_copies, options.tie, options.untie}));
  });
  edit().onnx_files.push_back(std::filesystem::absolute(onnx_file));
  return *this;
}

Model& Model::add(const Wiring& wiring, std::shared_ptr<Stage> stage) {
  add_body(edit(), wiring,
           [&](Wiring own) { return api::make_custom_body(std::move(own), std::move(stage)); });
  return *this;
}

std::vector<Expression> Model::inputs_of(const Wiring& wiring, std::size_t count) {
  if (wiring.inputs.size() != count) {
    refuse("stage {} is wired to {}, but its function takes {}", quote(wiring.name),
           counted(wiring.inputs.size(), "input"), count);
  }
  std::vector<Expression> inputs;
  inputs.reserve(count);
  for (const std::string& name : wiring.inputs) inputs.push_back(api::make_expression(graph::Input{name}));
  return inputs;
}

Model& Model::add_expressions(const Wiring& wiring, const std::vector<Expression>& outputs) {
  add_body(edit(), wiring,
           [&](Wiring own) { return std::make_shared<api::FormulaBody>(std::move(own), outputs); });
  return *this;
}

Tensor Model::weight(const std::string& name) const {
  std::vector<std::string> names;
  for (const api::Assembly assembly{*definition_, false};
       const graph::ModelParameter& parameter : assembly.parameters) {
    if (parameter.name == name) return io::load({parameter.type, parameter.read});
    if (parameter.learnable) names.push_back(parameter.name);
  }
  refuse("the model has no weight {}; it has {}", quote(name), quote_all(names));
}

void Model::save(const std::filesystem::path& onnx_file, const std::vector<std::string>& stages) const {
  api::save_stages({*definition_, false}, onnx_file, stages, {}, nullptr);
}

}  // namespace troupe
