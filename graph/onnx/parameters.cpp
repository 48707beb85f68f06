// Decides which stored tensors are literals, which are parameters, and which of those can be learned.

#include <algorithm>

#include "base/elements.h"
#include "graph/onnx/onnx_model.h"
#include "graph/onnx/operators.h"
#include "graph/onnx/unique_names.h"

namespace troupe::graph::importer {
namespace {

bool is_available(const SourceTensor& tensor) {
  try {
    tensor.check();
    return tensor.contents.read != nullptr;
  } catch (const Refusal&) {
    return false;
  }
}

class ParameterTable {
 public:
  explicit ParameterTable(OnnxModel& model) : model_(model), held_(model.slots.size()) {
    model.uses.resize(model.tensors.size());
    for (std::size_t slot = 0; slot < held_.size(); ++slot) {
      if (const auto* tensor = std::get_if<TensorIndex>(&model.slots[slot])) held_[slot] = *tensor;
    }
  }

  void add_step(const Step& step, const ModelNode& node) {
    for (std::size_t position = 0; position < step.inputs.size(); ++position) {
      if (ModelParameter* parameter = read(step.inputs[position])) {
        if (!step.known || position >= step.known->first_setting) parameter->learnable = false;
        if (!node.module_path.empty()) parameter->module_paths.push_back(node.module_path);
      }
    }
    for (const auto& [name, attribute] : step.attributes) {
      if (const auto* tensor = std::get_if<TensorIndex>(&attribute)) use(*tensor, node.name, false);
    }
    const bool passes_on = node.operator_type == "Identity" || node.operator_type == "Cast";
    if (passes_on && step.inputs.size() == 1 && step.outputs.size() == 1 &&
        std::min(step.inputs[0], step.outputs[0]) != absent) {
      held_[step.outputs[0]] = held_[step.inputs[0]];
    }
  }

  /// Notes that a slot is read. Gives its parameter, if it holds one.
  ModelParameter* read(Slot slot) {
    if (slot == absent || !held_[slot]) return nullptr;
    const TensorUse& used = use(*held_[slot], model_.tensors[*held_[slot]].name, true);
    return used.parameter ? &model_.parameters[*used.parameter] : nullptr;
  }

 private:
  const TensorUse& use(TensorIndex index, const std::string& name, bool is_initializer) {
    TensorUse& used = model_.uses[index];
    if (used.literal || used.parameter) return used;
    const SourceTensor& tensor = model_.tensors[index];
    const TensorType& type = tensor.contents.type;
    const std::int64_t count = element_count(type.shape);
    const bool is_module_scalar = tensor.provenance.kind >= Provenance::Kind::named_number;
    const bool learnable =
        is_initializer && is_floating(type.element) && (!type.shape.empty() || is_module_scalar) && count > 0;
    if (!learnable && count <= literal_elements_max && is_available(tensor)) {
      used.literal = io::load(tensor.contents);
    } else if (!tie_to_earlier(index)) {
      used.parameter = static_cast<ParameterIndex>(model_.parameters.size());
      model_.parameters.push_back({.name = names_.take(name),
                                   .type = type,
                                   .read = tensor.contents.read,
                                   .learnable = learnable,
                                   .provenance = tensor.provenance});
    }
    return used;
  }

  /// The first copy of a weight that is read becomes the parameter.
  bool tie_to_earlier(TensorIndex index) {
    const SourceTensor& copy = model_.tensors[index];
    if (!copy.weight) return false;
    const auto [first, is_first] = first_copies_.try_emplace(copy.weight->number, index);
    if (is_first) return false;
    const ParameterIndex parameter = *model_.uses[first->second].parameter;
    model_.uses[index] = {
        .parameter = parameter,
        .transposed = copy.weight->transposed != model_.tensors[first->second].weight->transposed};
    model_.parameters[parameter].tied_copies.push_back(copy.name);
    model_.parameters[parameter].provenance.absorb(copy.provenance);
    return true;
  }

  OnnxModel& model_;
  std::vector<std::optional<TensorIndex>> held_;  ///< By slot.
  UniqueNames names_;
  std::map<std::size_t, TensorIndex> first_copies_;  ///< By the number of their weight.
};

}  // namespace

void assign_parameters(OnnxModel& model) {
  ParameterTable table{model};
  for (std::size_t step = 0; step < model.steps.size(); ++step)
    table.add_step(model.steps[step], model.nodes[step]);
  for (const Slot output : model.output_slots) table.read(output);
  for (const Body& body : model.bodies) {
    for (const Slot output : body.outputs) table.read(output);
  }
}

}  // namespace troupe::graph::importer
