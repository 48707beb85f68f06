#include "model/composed_model.h"

#include <set>

#include "base/errors.h"
#include "base/text.h"
#include "model/wiring.h"

namespace troupe::modeling {
namespace {

/// What a free size is tried as. 1 comes last, since it would broadcast over a mismatch.
constexpr std::array<std::int64_t, 11> probed_sizes{2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 1};

struct ValueNeeded {};

Shape probed_shape(const graph::ModelInput& input, std::int64_t free_size) {
  if (!input.dimensions) throw ValueNeeded{};
  Shape shape;
  for (const auto& dimension : *input.dimensions) shape.push_back(dimension.size.value_or(free_size));
  return shape;
}

bool has_free_inner_size(const graph::ModelInput& input) {
  const auto is_free = [](const auto& dimension) { return !dimension.size; };
  return input.dimensions && !input.dimensions->empty() &&
         std::any_of(input.dimensions->begin() + 1, input.dimensions->end(), is_free);
}

}  // namespace

ComposedModel::ComposedModel(const ModelDefinition& definition, bool for_training)
    : training(for_training), is_trained(!definition.trained.empty()) {
  if (definition.stages.empty()) refuse("the model has no stages");
  inputs = find_inputs(definition);
  optional_inputs = find_optional_inputs(definition);
  std::map<std::string, graph::ParameterIndex> indices;
  for (const auto& stage : sort_stages(definition.stages)) add_part(stage, indices);

  std::set<std::string> read;
  for (const auto& stage : definition.stages)
    read.insert(stage->wiring.inputs.begin(), stage->wiring.inputs.end());
  for (const auto& stage : definition.stages) {
    std::ranges::copy_if(stage->wiring.outputs, std::back_inserter(outputs),
                         [&](const std::string& name) { return !read.contains(name); });
  }
  replaced.resize(parameters.size());
  for (const auto& [name, tensor] : definition.trained) {
    parameters[indices.at(name)].read = io::stored(tensor).read;
    replaced[indices.at(name)] = true;
  }
}

void ComposedModel::add_part(const std::shared_ptr<const StageDefinition>& stage,
                             std::map<std::string, graph::ParameterIndex>& indices) {
  const Wiring& wiring = stage->wiring;
  Part part{stage, static_cast<graph::Origin>(nodes.size())};
  for (const graph::ModelNode& node : stage->nodes) {
    nodes.emplace_back(node).pinned_rank = wiring.device;
    nodes.back().stage_name = wiring.name;
  }
  for (const graph::ModelParameter& own : stage->parameters) {
    const auto [entry, added] = indices.try_emplace(own.name, parameters.size());
    if (added) parameters.push_back(own);
    graph::ModelParameter& shared = parameters[part.parameters.emplace_back(entry->second)];
    if (shared.type != own.type) {
      refuse("stage {} has the weight {} as {}, but it was {} before", quote(wiring.name), quote(own.name),
             to_string(own.type), to_string(shared.type));
    }
    if (!wiring.name.empty()) shared.module_paths.push_back(wiring.name);
  }
  parts.push_back(std::move(part));
}

void ComposedModel::check_weights() const {
  for (const Part& part : parts) {
    if (const auto file = part.stage->onnx())
      with_stage_context(part.stage->wiring, [&] { file->check_weights(); });
  }
}

void ComposedModel::check(std::size_t device_count, const Shapes& max_shapes,
                          const std::vector<std::string>& wanted) const {
  for (const Part& part : parts) {
    const Wiring& wiring = part.stage->wiring;
    if (wiring.device && (*wiring.device < 0 || std::cmp_greater_equal(*wiring.device, device_count))) {
      refuse("stage {} is pinned to device {}, but the list has {}", quote(wiring.name), *wiring.device,
             counted(device_count, "device"));
    }
  }
  // A file alone is wired to nothing, and its free sizes may be related in ways that no probe would guess.
  if (parts.size() > 1 || parts.front().stage->onnx() == nullptr) probe(max_shapes, wanted);
}

std::optional<io::TensorTypes> ComposedModel::probe(const Shapes& shapes,
                                                    const std::vector<std::string>& wanted) const {
  std::string first_refusal;
  for (const std::int64_t size : probed_sizes) {
    graph::Binding binding{.shapes = shapes, .outputs = wanted};
    binding.value_of = [](const std::string& /*name*/) -> Tensor { throw ValueNeeded{}; };
    try {
      io::TensorTypes types;
      for (const graph::ModelInput& input : inputs) {
        if (!shapes.contains(input.name)) binding.shapes[input.name] = probed_shape(input, size);
        types[input.name] = {input.element, binding.shapes[input.name]};
      }
      const graph::Graph graph = lower(binding);
      for (const graph::Output& output : graph.outputs) types[output.name] = graph.nodes[output.node].type;
      return types;
    } catch (const ValueNeeded&) {
      return std::nullopt;
    } catch (const Refusal& refusal) {
      if (first_refusal.empty()) first_refusal = refusal.what();
    }
  }
  const bool guessed = std::ranges::any_of(inputs, [&](const graph::ModelInput& input) {
    return !shapes.contains(input.name) && has_free_inner_size(input);
  });
  refuse("{}{}", first_refusal,
         guessed ? " (free sizes were tried as powers of two; if only others suit, give them as max_shapes)"
                 : "");
}

std::shared_ptr<const graph::Model> compose(const ModelDefinition& definition, bool for_training) {
  if (for_training && definition.is_inference_only)
    refuse("the model was loaded with `inference_only`, so it cannot be trained");
  const bool is_file_alone = !definition.title.empty() && definition.stages.size() == 1 &&
                             definition.inputs.empty() && definition.trained.empty();
  if (is_file_alone) return definition.stages.front()->onnx();
  return std::make_shared<const ComposedModel>(definition, for_training);
}

std::vector<const graph::Model*> files_in(const graph::Model& model) {
  const auto* composed = dynamic_cast<const ComposedModel*>(&model);
  if (composed == nullptr) return {&model};
  std::vector<const graph::Model*> files;
  for (const ComposedModel::Part& part : composed->parts) {
    if (const auto file = part.stage->onnx()) files.push_back(file.get());
  }
  return files;
}

}  // namespace troupe::modeling
