// Finds the steps that some outputs need, and what troupe lacks for those.

#include <algorithm>
#include <ranges>

#include "graph/onnx/onnx_model.h"

namespace troupe::graph::importer {
namespace {

Slot slot_named(const OnnxModel& model, const std::string& name) {
  if (const auto found = std::ranges::find(model.outputs, name); found != model.outputs.end())
    return model.output_slots[found - model.outputs.begin()];
  if (const auto found = model.computed_slots.find(name); found != model.computed_slots.end())
    return found->second;
  refuse("the model has no output {}; it has {}, and no node gives that name", quote(name),
         quote_all(model.outputs));
}

}  // namespace

void list_unsupported(const OnnxModel& model, std::size_t step, Unsupported& unsupported) {
  for (const std::string& feature : model.steps[step].unsupported)
    unsupported.add(feature, model.nodes[step].name);
}

void list_unsupported(const OnnxModel& model, Unsupported& unsupported) {
  for (std::size_t step = 0; step < model.steps.size(); ++step) list_unsupported(model, step, unsupported);
}

Needs::Needs(const OnnxModel& model, const std::vector<std::string>& wanted) : slots(model.slots.size()) {
  for (std::size_t output = 0; wanted.empty() && output < model.outputs.size(); ++output)
    outputs.emplace_back(model.outputs[output], model.output_slots[output]);
  for (const std::string& name : wanted) outputs.emplace_back(name, slot_named(model, name));
  for (const auto& [name, slot] : outputs) slots[slot] = true;

  const auto need = [&](const std::vector<Slot>& read) {
    for (const Slot slot : read) {
      if (slot != absent) slots[slot] = true;
    }
  };
  std::vector<std::size_t> needed;
  for (std::size_t index = model.steps.size(); index-- > 0;) {
    const Step& step = model.steps[index];
    if (std::ranges::none_of(step.outputs, [&](Slot slot) { return has(slot); })) continue;
    needed.push_back(index);
    need(step.inputs);
    if (step.body) need(model.bodies[*step.body].outputs);
  }
  Unsupported unsupported;
  for (const std::size_t index : needed | std::views::reverse) {
    steps[model.steps[index].within].push_back(index);
    list_unsupported(model, index, unsupported);
  }
  unsupported.refuse_if_any(fmt::format("cannot compute {}: ", quote(model.path.string())));
}

void OnnxModel::check_support(const std::vector<std::string>& wanted) const {
  std::ignore = Needs{*this, wanted};
}

}  // namespace troupe::graph::importer
