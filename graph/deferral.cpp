#include "graph/deferral.h"

#include <fmt/core.h>

#include "graph/inspect.h"

namespace troupe::graph {
namespace {

/// An input of no more, such as a shape or a flag, is a setting: it is cheaper to compile for its values than
/// to take another round.
constexpr std::int64_t setting_elements_max = 64;

std::string carried_name(std::string_view name) { return fmt::format("{}{}", carried_prefix, name); }

}  // namespace

void Deferral::begin_node() {
  name_count_ = 0;
  kept_.clear();
}

Tensor Deferral::decide_as(std::string_view question, Value value, std::optional<double> guess) {
  const std::string name = carried_name(question);
  if (binding_.computed_sizes == ComputedSizes::on_host || source_of(value) != Source::devices)
    return builder_.evaluate(value);
  Graph& graph = builder_.graph();
  graph.computed_size = graph.computed_size.value_or(builder_.origin());
  if (binding_.shapes.contains(name)) return builder_.evaluate(builder_.input(name, value.type()));
  if (binding_.computed_sizes == ComputedSizes::assumed) return guessed(value.type(), guess);
  graph.outputs.push_back({name, value.index()});
  throw Unanswered{};
}

Value Deferral::keep(Value value) {
  std::string name = next_name();
  value = resume(name, value);
  kept_.emplace_back(std::move(name), value);
  return value;
}

void Deferral::postpone_node() {
  builder_.graph().is_partial = true;
  for (const auto& [name, value] : kept_) carry(name, value);
}

void Deferral::carry(std::string_view name, Value value) {
  if (source_of(value) == Source::devices && !viewed_by(value).node().as<Input>())
    builder_.graph().outputs.push_back({carried_name(name), value.index()});
}

Value Deferral::resume(std::string_view name, Value value) {
  const bool is_given =
      binding_.computed_sizes == ComputedSizes::deferred && binding_.shapes.contains(carried_name(name));
  return is_given ? builder_.input(carried_name(name), value.type()) : value;
}

Deferral::Source Deferral::source_of(Value value) {
  while (std::ssize(sources_) <= value.index()) {
    const Node& node = builder_.node(static_cast<NodeIndex>(sources_.size()));
    Source source = Source::weights;
    for (const NodeIndex input : node.inputs) source = std::max(source, sources_[input]);
    if (const auto* input = node.as<Input>()) {
      const bool is_setting = element_count(node.type.shape) <= setting_elements_max &&
                              input->name != random_key_input && !input->name.starts_with(carried_prefix);
      source = is_setting ? Source::few_numbers : Source::devices;
    }
    const bool is_heavy = is_product(node) || node.as<kernels::Attention>();
    sources_.push_back(is_heavy && source == Source::few_numbers ? Source::devices : source);
  }
  return sources_[value.index()];
}

std::string Deferral::next_name() { return fmt::format("node {}/{}", builder_.origin(), name_count_++); }

/// A size with no bound, such as the duration of speech, mostly grows with the longest axis of the inputs.
Tensor Deferral::guessed(const TensorType& type, std::optional<double> guess) {
  has_guessed_ = true;
  std::int64_t longest = 1;
  for (const auto& [name, shape] : binding_.shapes) {
    if (!shape.empty() && !name.starts_with(carried_prefix))
      longest = std::max(longest, std::ranges::max(shape));
  }
  return builder_.evaluate(full(builder_, type, guess.value_or(static_cast<double>(longest))));
}

}  // namespace troupe::graph
