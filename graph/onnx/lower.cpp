// Runs the steps' formulas for one binding.

#include <algorithm>
#include <set>
#include <unordered_map>

#include "base/elements.h"
#include "graph/deferral.h"
#include "graph/onnx/adapters.h"
#include "graph/onnx/limits.h"
#include "graph/onnx/onnx_model.h"
#include "graph/onnx/operators.h"
#include "graph/onnx/packing.h"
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

/// No gradient passes through integers.
Value detached(Value x) {
  if (!is_floating(x.element())) return x;
  const std::size_t width = byte_width(x.element());
  const ElementType bits = width == 2   ? ElementType::int16
                           : width == 4 ? ElementType::int32
                                        : ElementType::int64;
  return bitcast(bitcast(x, bits), x.element());
}

class Lowering final : Control {
 public:
  Lowering(const OnnxModel& model, const Binding& binding)
      : model_(model),
        binding_(binding),
        needs_(model, binding.outputs),
        builder_(std::bind_front(&Lowering::contents_of, this),
                 std::bind_front(&Deferral::decide, &deferral_)),
        values_(model.slots.size()),
        is_postponed_(model.slots.size()) {}

  Graph run() && {
    for (const std::size_t step : needs_.steps[std::nullopt]) lower_or_postpone(step);
    builder_.set_origin(static_cast<Origin>(model_.nodes.size() - 1));
    builder_.graph().is_partial ? add_carried_outputs() : add_outputs();
    for (Origin step = 1; step < std::ssize(model_.steps); ++step) {
      if (model_.steps[step].follows_counterpart) builder_.graph().fused.push_back({step - 1, step});
    }
    Graph graph = std::move(builder_).finish();
    return binding_.signatures != nullptr ? std::move(graph) : prune(std::move(graph));
  }

 private:
  Sequences& sequences() override { return sequences_; }
  std::int64_t next_draw() override { return draw_count_++; }

  Value keep(Value value) override {
    return with_tensors(value, [&](std::size_t /*place*/, Value tensor) { return deferral_.keep(tensor); });
  }

  std::vector<Value> repeat(std::size_t index, const std::vector<Value>& inputs) override {
    const Body& body = model_.bodies[index];
    if (inputs.size() != body.inputs.size())
      refuse("its body has {}, and needs {}", counted(body.inputs.size(), "input"), inputs.size());
    count_step();
    conditions_.erase(conditions_.lower_bound(body.first_slot), conditions_.end());
    for (std::size_t input = 0; input < inputs.size(); ++input) values_[body.inputs[input]] = inputs[input];
    for (const std::size_t step : needs_.steps[index]) {
      if (is_taken(model_.steps[step].branch)) lower_step(step);
    }
    return transformed(body.outputs, [&](Slot slot) {
      const std::optional<Value> value = value_in(slot);
      if (!value) refuse("its body leaves an output out");
      return *value;
    });
  }

  std::optional<TensorType> declared_output(std::size_t body, std::size_t output) const override {
    const auto& types = model_.bodies[body].output_types;
    return output < types.size() ? types[output] : std::nullopt;
  }

  /// Replaces a tensor, or each tensor of a sequence.
  Value with_tensors(Value value, const std::function<Value(std::size_t place, Value tensor)>& replace) {
    const Sequence* sequence = sequences_.find(value);
    if (sequence == nullptr) return replace(0, value);
    if (sequence->empty()) return value;
    Sequence replaced;
    for (const Value tensor : *sequence) replaced.push_back(replace(replaced.size(), tensor));
    return sequences_.make(std::move(replaced));
  }

  static std::string carried_as(Slot slot, std::size_t place) {
    return fmt::format("value {}/{}", slot, place);
  }

  void add_outputs() {
    for (const auto& [name, slot] : needs_.outputs) {
      const Value value = *value_in(slot);
      const Sequence* sequence = sequences_.find(value);
      std::vector<Output>& outputs = builder_.graph().outputs;
      if (sequence == nullptr) outputs.push_back({name, value.index()});
      for (std::size_t place = 0; sequence != nullptr && place < sequence->size(); ++place)
        outputs.push_back({fmt::format("{}.{}", name, place), (*sequence)[place].index()});
    }
  }

  void add_carried_outputs() {
    for (const auto& [name, slot] : needs_.outputs) read_later_.insert(slot);
    for (const Slot slot : read_later_) {
      if (slot == absent || !values_[slot]) continue;
      with_tensors(*values_[slot], [&](std::size_t place, Value tensor) {
        deferral_.carry(carried_as(slot, place), tensor);
        return tensor;
      });
    }
  }

  void lower_or_postpone(std::size_t index) {
    const Step& step = model_.steps[index];
    builder_.set_origin(static_cast<Origin>(index));
    deferral_.begin_node();
    draw_count_ = 0;
    try {
      if (!is_taken(step.branch)) return;
      const auto waits = [&](Slot slot) { return slot != absent && is_postponed_[slot]; };
      if (std::ranges::any_of(slots_read_by(step), waits)) return postpone(step);
      lower_step(index);
    } catch (const Deferral::Unanswered&) {
      postpone(step);
    } catch (const Refusal&) {
      if (!deferral_.has_guessed()) throw;
      postpone(step);  // The guess may be at fault, so the plan does without this node.
    }
  }

  std::vector<Slot> slots_read_by(const Step& step) const {
    std::vector<Slot> read = step.body ? model_.bodies[*step.body].captured : std::vector<Slot>{};
    read.insert(read.end(), step.inputs.begin(), step.inputs.end());
    return read;
  }

  void postpone(const Step& step) {
    deferral_.postpone_node();
    for (const Slot slot : slots_read_by(step)) read_later_.insert(slot);
    for (const Slot slot : step.outputs) {
      if (slot != absent) is_postponed_[slot] = true;
    }
  }

  bool is_taken(std::optional<std::size_t> index) {
    if (!index) return true;
    const Branch& branch = model_.branches[*index];
    return is_taken(branch.within) && holds(branch.condition) == branch.when;
  }

  /// Each condition is asked for once.
  bool holds(Slot condition) {
    const auto [known, is_new] = conditions_.try_emplace(condition);
    if (is_new && !is_postponed_[condition]) {
      const std::optional<Value> value = value_in(condition);
      if (!value || value->count() != 1)
        refuse("the condition {} must be one value", quote(model_.slot_names[condition]));
      const std::string question = fmt::format("condition {}/{}", condition, ask_counts_[condition]++);
      known->second =
          deferral_.decide_as(question, cast(*value, ElementType::boolean), 1).values<bool>().front();
    }
    if (!known->second) throw Deferral::Unanswered{};
    return *known->second;
  }

  bool trains() const { return !binding_.trained.empty() && !binding_.evaluating; }

  void count_step() {
    if (++step_count_ > nodes_max) refuse("the loops unroll to more than {} nodes", nodes_max);
  }

  void lower_step(std::size_t index) try {
    count_step();
    const Step& step = model_.steps[index];
    const Call call = call_of(step);
    std::vector<Value> results = step.known->formula(call).values;
    if (const auto found = model_.adapters.find(index); found != model_.adapters.end()) {
      const Adapter& adapter = found->second;
      results[0] = with_branch(results[0], call, parameter(adapter.down), parameter(adapter.up),
                               adapter.alpha, trains() ? model_.adapter_dropout : 0);
    }
    if (step.torch_function == "detach" && trains()) results[0] = detached(results[0]);
    for (std::size_t output = 0; output < call.output_count; ++output) {
      const Slot slot = step.outputs[output];
      if (!needs_.has(slot)) continue;
      if (output >= results.size()) refuse("it has no output {}", output);
      require_within_limits(results[output]);
      const auto resumed = [&](std::size_t place, Value tensor) {
        return deferral_.resume(carried_as(slot, place), tensor);
      };
      values_[slot] = is_later_round_ ? with_tensors(results[output], resumed) : results[output];
    }
    if (binding_.signatures == nullptr || step.within) return;
    if (model_.nodes[index].operator_type == "Constant") constants_.insert(step.outputs.front());
    binding_.signatures->push_back({builder_.origin(), ports(step.inputs, call.inputs),
                                    ports(step.outputs, {results.begin(), results.end()})});
  } catch (const Refusal& refusal) {
    const ModelNode& node = model_.nodes[index];
    refuse("{} {}: {}", node.operator_type, quote(node.name), refusal.what());
  }

  Call call_of(const Step& step) {
    Call call{.builder = builder_,
              .opset = step.opset,
              .rows = binding_.rows,
              .output_count = step.outputs.size(),
              .attributes = step.attributes,
              .stored = [this](TensorIndex tensor) { return stored(tensor); },
              .evaluating = binding_.evaluating,
              .control = this,
              .body = step.body,
              .is_from_pytorch = model_.message->producer_name() == "pytorch"};
    while (step.outputs[call.output_count - 1] == absent) --call.output_count;
    for (const Slot slot : step.inputs) {
      const std::size_t position = call.inputs.size();
      const auto* tensor = model_.tensor_in(slot);
      if (tensor != nullptr && model_.tensors[*tensor].packed) call.packed_inputs.insert(position);
      const std::optional<Value> input = call.inputs.emplace_back(value_in(slot));
      if (input && position >= step.known->sequence_inputs && sequences_.find(*input))
        refuse("input {} must be a tensor", position);
    }
    if (step.known->name == "If")
      call.inputs[0] = scalar(builder_, ElementType::boolean, holds(step.inputs[0]) ? 1 : 0);
    // The exporter forgets to turn this one on.
    if (step.torch_function == "scaled_dot_product_attention" && call.inputs.size() == 2 && trains())
      call.inputs.emplace_back(scalar(builder_, ElementType::boolean, 1));
    return call;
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
    const ParameterIndex index = *use.parameter;
    const auto form = model_.packed_forms.find(index);
    const auto is_among = [&](const std::vector<bool>& flags) { return !flags.empty() && flags[index]; };
    const bool is_packed =
        form != model_.packed_forms.end() && !is_among(binding_.trained) && !is_among(binding_.replaced);
    const Value value = !is_packed ? parameter(index)
                                   : unpacked(form->second, model_.parameters[index].type,
                                              parameter(form->second.codes), parameter(form->second.scales));
    return use.transposed ? swap_axes(value, 0, 1) : value;
  }

  Value parameter(ParameterIndex index) {
    if (!parameters_.contains(index))
      parameters_.emplace(index, builder_.parameter(index, model_.parameters[index].type));
    return parameters_.at(index);
  }

  Tensor contents_of(const Node& source) const {
    if (const auto* parameter = source.as<Parameter>()) {
      return io::load({source.type, model_.parameters[parameter->index].read});
    }
    const std::string& name = source.as<Input>()->name;
    if (name == random_key_input && !binding_.shapes.contains(name))
      refuse("a random number cannot decide a shape or a branch in training");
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
  Needs needs_;
  Builder builder_;
  Deferral deferral_{builder_, binding_};
  Sequences sequences_{builder_};
  bool is_later_round_ = is_later_round(binding_.shapes);
  std::vector<std::optional<Value>> values_;        ///< By slot.
  std::vector<bool> is_postponed_;                  ///< By slot.
  std::set<Slot> read_later_;                       ///< By the steps that are postponed.
  std::map<Slot, std::optional<bool>> conditions_;  ///< Empty for one that is unanswered.
  std::map<Slot, int> ask_counts_;                  ///< A body asks for its own conditions in each iteration.
  std::size_t step_count_ = 0;
  std::int64_t draw_count_ = 0;
  std::unordered_map<ParameterIndex, Value> parameters_;
  std::set<Slot> constants_;  ///< Constant nodes' outputs, which count as initializers.
};

}  // namespace

Graph OnnxModel::lower(const Binding& binding) const { return Lowering{*this, binding}.run(); }

}  // namespace troupe::graph::importer
