#include "graph/onnx/module_weights.h"

#include "graph/onnx/adapters.h"
#include "graph/onnx/copies.h"
#include "graph/onnx/weight_products.h"
#include "graph/operations.h"
#include "io/sources.h"
#include "io/tensor_writer.h"

namespace troupe::graph {
namespace importer {

std::map<std::string, ModuleWeight> find_module_weights(const OnnxModel& model) {
  const auto is_as_in_module = [](const ModelParameter& parameter) {
    const std::string& stated = parameter.provenance.name;
    return !parameter.is_packed &&
           (stated.empty() ? !is_generated_name(parameter.name) : stated == parameter.name);
  };
  std::map<std::string, ModuleWeight> weights;
  for (ParameterIndex index = 0; const ModelParameter& parameter : model.parameters) {
    if (is_as_in_module(parameter)) weights[parameter.name] = {index};
    ++index;
  }
  // A linear layer's weight is folded with its transpose, and one that is tied goes by another's name.
  std::map<std::string, std::vector<ModuleWeight>> linear;
  for (const WeightProduct& product : find_weight_products(model)) {
    const bool has_path = product.module != model.nodes[product.step].name;
    if (product.weight && has_path &&
        (!product.owns_weight || !is_as_in_module(model.parameters[*product.weight])))
      linear[product.module + ".weight"].push_back({*product.weight, product.has_inputs_first});
  }
  for (const auto& [name, claims] : linear) {
    if (std::ranges::count(claims, claims[0].parameter, &ModuleWeight::parameter) == std::ssize(claims))
      weights.try_emplace(name, claims[0]);
  }
  return weights;
}

std::map<std::string, ModuleWeight> module_weights_of(const OnnxModel& model,
                                                      const std::vector<bool>& wanted) {
  std::map<std::string, ModuleWeight> weights = find_module_weights(model);
  std::erase_if(weights, [&](const auto& entry) { return !wanted[entry.second.parameter]; });
  std::vector<bool> lacking = wanted;
  for (const auto& [name, weight] : weights) lacking[weight.parameter] = false;
  if (const auto first = std::ranges::find(lacking, true); first != lacking.end()) {
    refuse(
        "the file does not say what {} was in its module, so it can be saved only as ONNX; export with "
        "optimize=False",
        quote(model.parameters[first - lacking.begin()].name));
  }
  return weights;
}

std::vector<bool> changed_in(const Model& model, const TrainedContents& contents) {
  std::vector<bool> changed(model.parameters.size());
  for (ParameterIndex index = 0; index < std::ssize(changed); ++index)
    changed[index] = model.parameters[index].in_adapter || contents(index) != nullptr;
  return changed;
}

io::StoredTensor transposed(const io::StoredTensor& matrix) {
  const auto turn = [matrix] {
    Builder builder;
    return io::stored(builder.evaluate(swap_axes(builder.literal(io::load(matrix)), 0, 1))).read;
  };
  return {{matrix.type.element, {matrix.type.shape.rbegin(), matrix.type.shape.rend()}},
          io::deferred(turn),
          matrix.origin};
}

io::StoredTensor present_contents(const ModelParameter& parameter, const TrainedBytes& trained) {
  if (!trained) return {parameter.type, parameter.read};
  return {parameter.type, io::deferred([type = parameter.type, trained] {
            const Tensor whole{type};
            trained(io::sink_into(whole));
            return io::stored(whole).read;
          })};
}

namespace {

/// Those that are changed, once the adapters are merged into them.
std::map<std::string, ModuleWeight> weights_to_save(const OnnxModel& model, std::vector<bool> changed) {
  for (const auto& [step, adapter] : model.adapters) {
    if (!adapter.merges_into) {
      refuse(
          "the adapter of {} cannot be merged, since its weight is quantised or shared; save it as an "
          "adapter or as ONNX",
          quote(adapter.module));
    }
    changed[adapter.down] = changed[adapter.up] = false;
    changed[*adapter.merges_into] = true;
  }
  return module_weights_of(model, changed);
}

}  // namespace
}  // namespace importer

void check_state_dict(const Model& model, const TrainedContents& contents) {
  importer::weights_to_save(dynamic_cast<const importer::OnnxModel&>(model),
                            importer::changed_in(model, contents));
}

void save_state_dict(const Model& model, const std::filesystem::path& path, const TrainedContents& contents) {
  using namespace importer;
  const auto& file = dynamic_cast<const OnnxModel&>(model);
  const TrainedContents merged = with_adapters_merged(file, contents);
  io::StoredTensors tensors;
  for (const auto& [name, weight] : weights_to_save(file, changed_in(model, contents))) {
    const io::StoredTensor tensor =
        present_contents(model.parameters[weight.parameter], merged(weight.parameter));
    tensors[name] = weight.is_transposed ? transposed(tensor) : tensor;
  }
  io::write_tensors(path, std::move(tensors));
}

}  // namespace troupe::graph
