#include "graph/builder.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/errors.h"
#include "graph/layout.h"

namespace troupe::graph {
namespace {

/// Enough for shape arithmetic. Larger constants, such as masks, are cheaper to recompute than to store.
constexpr std::int64_t folded_elements_max = 64;

/// Of a tensor that a shape follows from. A few bytes of a model can describe one of any size.
constexpr std::int64_t computed_elements_max = std::int64_t{1} << 26;

/// A larger step on the way to a value is let go: those to a large batch's mask would fill gigabytes.
constexpr Bytes kept_bytes_max = 16_MiB;

}  // namespace

Builder::Builder(Graph graph, Contents contents) : contents_(std::move(contents)), graph_(std::move(graph)) {
  places_.reserve(graph_.nodes.size());
  for (const Node& node : blocks_.emplace_back(std::exchange(graph_.nodes, {}))) enlist(node);
}

void Builder::set_origin(Origin origin, bool backward) {
  origin_ = origin;
  backward_ = backward;
}

Value Builder::input(std::string_view name, const TensorType& type) {
  if (const auto known = inputs_.find(name); known != inputs_.end()) return {*this, known->second};
  return append({Input{std::string{name}}, {}, type});
}

Value Builder::parameter(ParameterIndex index, TensorType type) {
  return append({Parameter{index}, {}, std::move(type)});
}

Value Builder::literal(Tensor tensor) {
  TensorType type = tensor.type();
  return append({Literal{std::move(tensor)}, {}, std::move(type)});
}

Value Builder::add(Operation operation, const std::vector<Value>& inputs, TensorType type) {
  const std::int64_t count = element_count(type.shape);
  if (count == 0) return literal(Tensor{std::move(type)});

  Node node{std::move(operation), {}, std::move(type), origin_, backward_};
  node.inputs.reserve(inputs.size());
  for (const Value input : inputs) node.inputs.push_back(input.index());
  // A broadcast stays one, so that patterns and kernels still see a scalar.
  const bool small = count <= folded_elements_max && !node.as<Broadcast>();
  const Value value = append(std::move(node));
  const auto is_small = [](Value input) { return input.count() <= folded_elements_max; };
  if (small && is_constant(value) && std::ranges::all_of(inputs, is_small)) {
    Tensor folded = evaluate(value);
    blocks_.back().back() = {Literal{std::move(folded)}, {}, value.type()};
  }
  return value;
}

Value Builder::append(Node node) {
  constexpr std::size_t block_size = 256;
  if (blocks_.empty() || blocks_.back().size() == blocks_.back().capacity())
    blocks_.emplace_back().reserve(block_size);
  return enlist(blocks_.back().emplace_back(std::move(node)));
}

Value Builder::enlist(const Node& node) {
  const NodeIndex index = node_count();
  if (const auto* input = node.as<Input>()) inputs_.emplace(input->name, index);
  constant_.push_back(!node.as<Input>() && !node.as<Parameter>() && !node.as<Opaque>() &&
                      std::ranges::all_of(node.inputs, [&](NodeIndex input) { return constant_[input]; }));
  places_.push_back(&node);
  return {*this, index};
}

Tensor Builder::evaluate(Value value) {
  // No recursion: a chain may be as long as the model.
  std::map<NodeIndex, int> missing;  // With the number of readings that are yet to come.
  for (std::vector<NodeIndex> open{value.index()}; !open.empty();) {
    const NodeIndex index = open.back();
    open.pop_back();
    if (evaluated_.contains(index) || missing[index]++ > 0) continue;
    open.insert(open.end(), node(index).inputs.begin(), node(index).inputs.end());
  }
  for (const auto& [index, readings] : missing) {
    evaluated_.emplace(index, compute(node(index)));
    for (const NodeIndex input : node(index).inputs) {
      const auto step = missing.find(input);
      if (step != missing.end() && --step->second == 0 && node(input).type.bytes() > kept_bytes_max)
        evaluated_.erase(input);
    }
  }
  return evaluated_.at(value.index());
}

Tensor Builder::compute(const Node& node) {
  if (const auto* literal = node.as<Literal>()) return literal->tensor;
  if (element_count(node.type.shape) > computed_elements_max) {
    refuse("a tensor that decides a shape may have at most {} elements, but this is {}",
           computed_elements_max, to_string(node.type));
  }
  if (node.as<Input>() || node.as<Parameter>()) {
    ensure(contents_ != nullptr, "only a builder with contents evaluates inputs and parameters");
    Tensor contents = contents_(node);
    if (const auto* input = node.as<Input>(); input && input->name != random_key_input)
      graph_.bound_inputs.emplace(input->name, contents);
    return contents;
  }
  if (node.as<Opaque>()) refuse("what a custom stage computes cannot decide a shape or a branch");

  if (node.as<Reshape>()) {
    const auto source = std::make_shared<Tensor>(evaluated_.at(node.inputs[0]));
    return {node.type, {source, source->bytes().data()}};
  }

  kernels::Call call{node.is_view() ? kernels::Cast{} : *node.as<kernels::Primitive>(), {}, node.type};
  std::vector<std::byte*> addresses;
  for (const NodeIndex input : node.inputs) {
    Layout layout = Layout::dense(places_[input]->type);
    if (node.is_view()) layout = view_layout(node, layout).value();
    addresses.push_back(evaluated_.at(input).bytes().data() + layout.offset_bytes());
    call.inputs.push_back(std::move(layout.operand));
  }
  return kernels::evaluate(call, addresses);
}

Graph Builder::finish() && {
  if (!blocks_.empty()) graph_.nodes = std::exchange(blocks_.front(), {});
  graph_.nodes.reserve(places_.size());
  for (std::vector<Node>& block : blocks_) std::ranges::move(block, std::back_inserter(graph_.nodes));
  return std::move(graph_);
}

}  // namespace troupe::graph
