#include <algorithm>

#include "graph/onnx/adapters.h"
#include "graph/onnx/onnx.h"
#include "graph/onnx/packing.h"
#include "graph/onnx/stages.h"

namespace troupe::graph {
namespace importer {

void OnnxModel::check_weights() const {
  for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    try {
      if (uses[tensor].parameter) tensors[tensor].check();
    } catch (const Refusal& refusal) {
      refuse("cannot read the weight {}: {}", quote(tensors[tensor].name), refusal.what());
    }
  }
}

namespace {

std::shared_ptr<const Model> load_file(std::shared_ptr<const io::InputFile> file,
                                       const LoadOptions& options) {
  auto model = std::make_shared<OnnxModel>();
  model->path = file->path();
  Unsupported unsupported;
  Source source = read_source(std::move(file), unsupported, options);
  flatten_source(source, *model, unsupported);
  // An operator matters only to the outputs that need it, but the user learns of all at once.
  if (!unsupported.empty()) list_unsupported(*model, unsupported);
  unsupported.refuse_if_any();

  model->inputs = std::move(source.inputs);
  model->optional_inputs = std::move(source.optional_inputs);
  model->ties_are_settled = source.ties_are_settled;
  model->message = std::move(source.message);
  model->tensors = std::move(source.tensors);
  model->cuts = annotated_cuts(*model);
  assign_parameters(*model);
  for (ModelParameter& parameter : model->parameters) {
    std::vector<std::string>& paths = parameter.module_paths;
    std::ranges::sort(paths);
    paths.erase(std::unique(paths.begin(), paths.end()), paths.end());
  }
  add_adapters(*model, options);
  add_packed_forms(*model, options.quantize);
  return model;
}

}  // namespace
}  // namespace importer

std::shared_ptr<const Model> load_onnx(const std::filesystem::path& path, const LoadOptions& options) {
  auto file = std::make_shared<const io::InputFile>(path);
  try {
    return importer::load_file(std::move(file), options);
  } catch (const Refusal& refusal) {
    refuse("cannot load {}: {}", quote(path.string()), refusal.what());
  }
}

}  // namespace troupe::graph
