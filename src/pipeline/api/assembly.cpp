#include "pipeline/api/assembly.h"

#include <set>

#include "base/errors.h"
#include "base/text.h"
#include "pipeline/api/wiring.h"
#include "pipeline/train/job_files.h"

namespace troupe::api {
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

Assembly::Assembly(const Definition& definition, bool for_training)
    : onnx_files(definition.onnx_files), training(for_training), is_trained(!definition.trained.empty()) {
  if (definition.bodies.empty()) refuse("the model has no stages");
  inputs = find_inputs(definition);
  optional_inputs = find_optional_inputs(definition);
  std::map<std::string, graph::ParameterIndex> indices;
  for (const auto& body : sort_stages(definition.bodies)) add_part(body, indices);

  std::set<std::string> read;
  for (const auto& body : definition.bodies)
    read.insert(body->wiring.inputs.begin(), body->wiring.inputs.end());
  for (const auto& body : definition.bodies) {
    std::ranges::copy_if(body->wiring.outputs, std::back_inserter(outputs),
                         [&](const std::string& name) { return !read.contains(name); });
  }
  replaced.resize(parameters.size());
  for (const auto& [name, tensor] : definition.trained) {
    parameters[indices.at(name)].read = io::stored(tensor).read;
    replaced[indices.at(name)] = true;
  }
}

void Assembly::add_part(const std::shared_ptr<const Body>& body,
                        std::map<std::string, graph::ParameterIndex>& indices) {
  const Wiring& wiring = body->wiring;
  Part part{body, static_cast<graph::Origin>(nodes.size())};
  for (const graph::ModelNode& node : body->nodes) {
    nodes.emplace_back(node).pinned_rank = wiring.device;
    nodes.back().stage_name = wiring.name;
  }
  for (const graph::ModelParameter& own : body->parameters) {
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

void Assembly::check_weights() const {
  for (const Part& part : parts) {
    if (const graph::Model* file = part.body->onnx())
      blaming_stage(part.body->wiring, [&] { file->check_weights(); });
  }
}

void Assembly::check(const PipelineOptions& options, std::size_t device_count) const {
  pipeline::JobFiles{}.reads_models(onnx_files).writes(options.observation).check();
  for (const Part& part : parts) {
    const Wiring& wiring = part.body->wiring;
    if (wiring.device && (*wiring.device < 0 || std::cmp_greater_equal(*wiring.device, device_count))) {
      refuse("stage {} is pinned to device {}, but the list has {}", quote(wiring.name), *wiring.device,
             counted(device_count, "device"));
    }
  }
  // A file alone is wired to nothing, and its free sizes may be related in ways that no probe would guess.
  if (parts.size() > 1 || parts.front().body->onnx() == nullptr) probe(options.max_shapes, options.outputs);
}

std::optional<io::TensorTypes> Assembly::probe(const Shapes& shapes,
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

}  // namespace troupe::api
