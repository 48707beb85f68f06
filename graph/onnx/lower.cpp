// Runs the steps' formulas for one binding.

#include <algorithm>
#include <set>
#include <unordered_map>

#include "graph/onnx/limits.h"
#include "graph/onnx/onnx_model.h"
#include "graph/onnx/operators.h"
#include "graph/quantized.h"

namespace troupe::graph::importer {
namespace {

TensorType bound_type(const ModelInput& input, const Binding& binding) {
  const auto found = binding.shapes.find(input.name);
  if (found == binding.shapes.end()) refuse("the input {} is not given", quote(input.name));
  const Shape& shape = found->second;
  const auto suits = [](const ModelInput::Dimension& dimension, std::int64_t size) {
    return dimension.size.value_or(size) == size;
  };
  if (input.dimensions && !std::ranges::equal(*input.dimensions, shape, suits)) {
    refuse("the input {} must have the shape {}, got {}", quote(input.name),
           describe_dimensions(*input.dimensions), to_string(shape));
  }
  return {input.element, shape};
}

class Lowering {
 public:
  Lowering(const OnnxModel& model, const Binding& binding)
      : model_(model),
        binding_(binding),
        builder_([this](const Node& source) { return contents_of(source); }),
        values_(model.slots.size()),
        needed_(model.slots.size()),
        taken_(model.branches.size()) {}

  Graph run() && {
    const std::vector<std::size_t> outputs = wanted_outputs();
    for (const std::size_t output : outputs) needed_[model_.output_slots[output]] = true;
    for (const std::size_t step : needed_steps()) {
      try {
        if (is_taken(model_.steps[step].branch)) lower_step(step);
      } catch (const Refusal& refusal) {
        const ModelNode& node = model_.nodes[step];
        refuse("{} {}: {}", node.operator_type, quote(node.name), refusal.what());
      }
    }
    builder_.set_origin(static_cast<Origin>(model_.nodes.size() - 1));
    for (const std::size_t output : outputs) {
      builder_.graph().outputs.push_back(
          {model_.outputs[output], value_in(model_.output_slots[output])->index()});
    }
    for (Origin step = 1; step < std::ssize(model_.steps); ++step) {
      if (model_.steps[step].follows_counterpart) builder_.graph().fused.push_back({step - 1, step});
    }
    Graph graph = std::move(builder_).finish();
    return binding_.signatures != nullptr ? std::move(graph) : prune(std::move(graph));
  }

 private:
  std::vector<std::size_t> wanted_outputs() const {
    std::unordered_map<std::string_view, std::size_t> places;
    for (const std::string& name : model_.outputs) places.emplace(name, places.size());
    std::vector<std::size_t> wanted;
    for (const std::string& name : binding_.outputs.empty() ? model_.outputs : binding_.outputs) {
      if (!places.contains(name)) {
        refuse("the model has no output {}; it has {}", quote(name), quote_all(model_.outputs));
      }
      wanted.push_back(places.at(name));
    }
    return wanted;
  }

  bool is_needed(Slot slot) const { return slot != absent && needed_[slot]; }

  std::vector<std::size_t> needed_steps() {
    std::vector<std::size_t> steps;
    for (std::size_t index = model_.steps.size(); index-- > 0;) {
      const Step& step = model_.steps[index];
      if (std::ranges::none_of(step.outputs, [&](Slot slot) { return is_needed(slot); })) continue;
      steps.push_back(index);
      for (const Slot input : step.inputs) {
        if (input != absent) needed_[input] = true;
      }
    }
    std::ranges::reverse(steps);
    return steps;
  }

  bool is_taken(std::optional<std::size_t> index) {
    if (!index) return true;
    if (!taken_[*index]) {
      const Branch& branch = model_.branches[*index];
      taken_[*index] =
          is_taken(branch.within) && (integer_of(*value_in(branch.condition)) != 0) == branch.when;
    }
    return *taken_[*index];
  }

  void lower_step(std::size_t index) {
    const Step& step = model_.steps[index];
    builder_.set_origin(static_cast<Origin>(index));
    Call call{builder_,
              step.opset,
              binding_.rows,
              {},
              step.outputs.size(),
              step.attributes,
              [this](TensorIndex tensor) { return stored(tensor); },
              binding_.evaluating};
    while (step.outputs[call.output_count - 1] == absent) --call.output_count;
    for (const Slot input : step.inputs) {
      const auto* tensor = model_.tensor_in(input);
      if (tensor != nullptr && model_.tensors[*tensor].packed) call.packed_inputs.insert(call.inputs.size());
      call.inputs.push_back(value_in(input));
    }
    const std::vector<Value> results = step.known->formula(call).values;
    for (std::size_t output = 0; output < call.output_count; ++output) {
      if (!is_needed(step.outputs[output])) continue;
      if (output >= results.size()) refuse("it has no output {}", output);
      require_within_limits(results[output]);
      values_[step.outputs[output]] = results[output];
    }
    if (binding_.signatures == nullptr) return;
    if (model_.nodes[index].operator_type == "Constant") constants_.insert(step.outputs.front());
    binding_.signatures->push_back({builder_.origin(), ports(step.inputs, call.inputs),
                                    ports(step.outputs, {results.begin(), results.end()})});
  }

  std::vector<Signature::Port> ports(const std::vector<Slot>& slots,
                                     const std::vector<std::optional<Value>>& values) const {
    std::vector<Signature::Port> present;
    for (std::size_t place = 0; place < std::min(slots.size(), values.size()); ++place) {
      const std::optional<Value>& value = values[place];
      const Slot slot = slots[place];
      if (slot == absent || !value) continue;
      const bool is_stored = (model_.tensor_in(slot) && !input_in(slot)) || constants_.contains(slot);
      present.push_back({model_.slot_names[slot], value->type(), value->index(), is_stored});
    }
    return present;
  }

  /// Nothing if the slot is absent, or belongs to a branch that is not taken.
  std::optional<Value> value_in(Slot slot) {
    if (slot == absent) return std::nullopt;
    const ModelInput* input = input_in(slot);
    const auto* tensor = model_.tensor_in(slot);
    if (input == nullptr && tensor != nullptr) return stored(*tensor);
    if (input != nullptr && !values_[slot]) {
      values_[slot] = builder_.input(input->name, bound_type(*input, binding_));
      require_within_limits(*values_[slot]);
    }
    return values_[slot];
  }

  /// Null too for an input that is left to its default.
  const ModelInput* input_in(Slot slot) const {
    if (const auto* index = std::get_if<std::size_t>(&model_.slots[slot])) return &model_.inputs[*index];
    const auto found = model_.default_slots.find(slot);
    if (found == model_.default_slots.end()) return nullptr;
    const ModelInput& input = model_.optional_inputs[found->second];
    return binding_.shapes.contains(input.name) ? &input : nullptr;
  }

  Value stored(TensorIndex tensor) {
    const Value contents = as_it_lies(tensor);
    const std::optional<PackedType>& packed = model_.tensors[tensor].packed;
    if (!packed) return contents;
    const std::int64_t columns = contents.rank() == 1 ? element_count(packed->shape) : packed->shape.back();
    return reshape(unpack_codes(contents, packed->packing, columns), packed->shape);
  }

  Value as_it_lies(TensorIndex tensor) {
    const TensorUse& use = model_.uses[tensor];
    if (use.literal) return builder_.literal(*use.literal);
    auto found = parameters_.find(*use.parameter);
    if (found == parameters_.end()) {
      const Value parameter = builder_.parameter(*use.parameter, model_.parameters[*use.parameter].type);
      found = parameters_.emplace(*use.parameter, parameter).first;
    }
    return use.transposed ? swap_axes(found->second, 0, 1) : found->second;
  }

  Tensor contents_of(const Node& source) const {
    if (const auto* parameter = source.as<Parameter>()) {
      return io::load({source.type, model_.parameters[parameter->index].read});
    }
    const std::string& name = source.as<Input>()->name;
    if (name == random_key_input) refuse("a random number cannot decide a shape or a branch");
    if (!binding_.value_of)
      refuse("the value of the input {} decides a shape, so it must be given", quote(name));
    Tensor value = binding_.value_of(name);
    if (value.type() != source.type) {
      refuse("the input {} must be {}, got {}", quote(name), to_string(source.type), to_string(value.type()));
    }
    return value;
  }

  const OnnxModel& model_;
  const Binding& binding_;
  Builder builder_;
  std::vector<std::optional<Value>> values_;  ///< By slot.
  std::vector<bool> needed_;                  ///< By slot.
  std::vector<std::optional<bool>> taken_;    ///< By branch.
  std::unordered_map<ParameterIndex, Value> parameters_;
  std::set<Slot> constants_;  ///< Constant nodes' outputs, which count as initializers.
};

}  // namespace

Graph OnnxModel::lower(const Binding& binding) const { return Lowering{*this, binding}.run(); }

}  // namespace troupe::graph::importer
