#include "graph/decoder/prompt_graph.h"

#include "base/errors.h"
#include "base/text.h"
#include "graph/inspect.h"
#include "graph/rewrite.h"
#include "graph/single_row.h"

namespace troupe::graph {
namespace {

std::optional<std::int64_t> fixed_size(const ModelInput& input, std::size_t from_end) {
  if (!input.dimensions || input.dimensions->size() <= from_end) return std::nullopt;
  return input.dimensions->rbegin()[static_cast<std::ptrdiff_t>(from_end)].size;
}

/// A position beyond its table would otherwise be found only when a sequence got there.
void check_positions(const Model& model, const Graph& graph, std::int64_t length) {
  Builder builder{graph};
  const std::vector<NodeIndex> first = first_equivalents(graph);
  for (NodeIndex index = 0; index < std::ssize(graph.nodes); ++index) {
    const Value y{builder, index};
    const auto* gather = y.node().as<kernels::Gather>();
    if (!gather) continue;
    const Value indices{builder, first[unbroadcast(y.input(1)).index()]};
    if (!builder.is_constant(indices) || indices.count() != length) continue;
    const std::int64_t size = y.input(0).size(gather->axis);
    if (std::ranges::max(builder.evaluate(indices).values<std::int64_t>()) >= size)
      refuse("node {} has a table of only {} rows", quote(model.nodes[y.node().origin].name), size);
  }
}

}  // namespace

PromptLowering::PromptLowering(const Model& model, std::string output)
    : model_(model), output_(std::move(output)) {
  if (output_.empty() && !model.outputs.empty())
    output_ = std::ranges::count(model.outputs, "logits") > 0 ? "logits" : model.outputs.front();
  for (const ModelInput& input : model.inputs) add_input(input);
  if (tokens_ == nullptr) refuse("the model cannot generate, because it has no input for token ids");
  rows_ = fixed_size(*tokens_, 1).value_or(1);
}

void PromptLowering::add_input(const ModelInput& input) {
  static const std::map<std::string_view, Role> known{
      {"attention_mask", Role::ones},      {"position_ids", Role::positions},
      {"cache_position", Role::positions}, {"use_cache_branch", Role::zeros},
      {"num_logits_to_keep", Role::zeros}, {"logits_to_keep", Role::zeros}};
  const bool may_be_tokens =
      is_integer(input.element) && (input.name == "input_ids" || model_.find_input("input_ids") == nullptr);
  if (const auto found = known.find(input.name); found != known.end()) {
    roles_[input.name] = found->second;
  } else if (input.name.starts_with("past") && input.empty_shape(1)) {
    roles_[input.name] = Role::zeros;
  } else if (may_be_tokens && tokens_ == nullptr) {
    roles_[(tokens_ = &input)->name] = Role::tokens;
  } else {
    refuse(
        "the model cannot generate, because troupe does not know what to give its input {}; it knows token "
        "ids, "
        "attention_mask, position_ids, and a cache whose names start with past",
        quote(input.name));
  }
}

std::optional<std::int64_t> PromptLowering::fixed_length() const { return fixed_size(*tokens_, 0); }

Shape PromptLowering::shape_of(const ModelInput& input, std::int64_t length) const {
  const std::size_t rank = input.dimensions ? input.dimensions->size() : 2;
  if (roles_.at(input.name) != Role::zeros) return rank == 1 ? Shape{length} : Shape{rows_, length};
  return input.name.starts_with("past") ? *input.empty_shape(rows_) : Shape(rank, 1);
}

Value PromptLowering::constant_for(Builder& builder, const std::string& name, const TensorType& type) const {
  const auto role = roles_.find(name);
  if (role == roles_.end()) refuse("the model cannot generate, because it draws random numbers");
  if (role->second == Role::tokens)
    refuse("the tokens decide a shape or a branch, so the model cannot generate");
  if (role->second == Role::positions)
    return broadcast_to(iota(builder, type.shape.back(), type.element), type.shape);
  return full(builder, type, role->second == Role::ones ? 1 : 0);
}

Graph PromptLowering::lower(std::int64_t length, std::vector<Signature>* signatures) const {
  Binding binding{.outputs = {output_}, .rows = rows_, .evaluating = true, .signatures = signatures};
  for (const ModelInput& input : model_.inputs) binding.shapes[input.name] = shape_of(input, length);
  binding.value_of = [&](const std::string& name) {
    Builder builder;
    return builder.evaluate(
        constant_for(builder, name, {model_.find_input(name)->element, binding.shapes.at(name)}));
  };
  Graph graph = model_.lower(binding);
  graph.bound_inputs.clear();
  for (NodeIndex index = 0; signatures != nullptr && index < std::ssize(graph.nodes); ++index)
    graph.lineages.push_back({index});

  graph = Rewriter::apply(std::move(graph), [&](Rewriter& rewriter, Value old) -> std::optional<Value> {
    const auto* input = old.node().as<Input>();
    if (!input || input->name == tokens_->name) return std::nullopt;
    return constant_for(rewriter.builder(), input->name, old.type());
  });
  check_positions(model_, graph, length);
  return rows_ == 1 ? graph : first_row_of(graph);
}

Graph PromptLowering::first_row_of(const Graph& graph) const {
  const RowAnalysis analysis = analyse_rows(graph, {&tokens_->name, 1}, rows_);
  if (analysis.obstacle) refuse_to_generate(model_, analysis.obstacle->origin, analysis.obstacle->reason);
  SingleRow row = single_row(graph, analysis, rows_, {&graph.outputs.front().node, 1});
  row.graph.outputs = {{output_, row.roots.front()}};
  row.graph.fused = graph.fused;
  return prune(std::move(row.graph));
}

void refuse_to_generate(const Model& model, Origin origin, std::string_view reason) {
  const ModelNode& node = model.nodes[origin];
  refuse("the model cannot generate, because node {} ({}) {}", quote(node.name),
         printable(node.operator_type), reason);
}

Builder::Contents weights_of(const Model& model) {
  return [&model](const Node& source) {
    const ModelParameter& parameter = model.parameters[source.as<Parameter>()->index];
    const Tensor stored{parameter.type};
    parameter.read(0, stored.bytes());
    return cast_tensor(stored, source.type.element);
  };
}

}  // namespace troupe::graph
