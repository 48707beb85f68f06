#include "graph/rewrite.h"

#include <array>
#include <memory_resource>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "base/errors.h"
#include "base/lists.h"
#include "graph/attributes.h"

namespace troupe::graph {
namespace {

std::vector<int> count_readers(Graph& graph) {
  std::vector<int> readers(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    for (const NodeIndex input : node.inputs) ++readers[input];
  }
  for (const NodeIndex* result : results(graph)) ++readers[*result];
  return readers;
}

/// Scalars are compared by their bytes.
std::optional<Attributes> identity_of(const Node& node) {
  const auto* literal = node.as<Literal>();
  if (!literal || element_count(node.type.shape) > 1) return attributes_of(node);
  return transformed(literal->tensor.bytes(), [](std::byte byte) { return static_cast<std::int64_t>(byte); });
}

struct HashOfNumbers {
  std::size_t operator()(std::span<const std::int64_t> numbers) const {
    return std::hash<std::string_view>{}(
        {reinterpret_cast<const char*>(numbers.data()), numbers.size_bytes()});
  }
};

}  // namespace

Rewriter::Rewriter(Graph graph) : readers_(count_readers(graph)), old_(std::move(graph)) {}

Graph Rewriter::apply(Graph graph, const Rule& rule) {
  Rewriter rewriter{std::move(graph)};
  for (NodeIndex& index = rewriter.in_hand_; index < rewriter.old_.node_count(); ++index) {
    const Value old{rewriter.old_, index};
    rewriter.new_.set_origin(old.node().origin, old.node().backward);
    const std::optional<Value> stand_in = rule(rewriter, old);
    if (!stand_in) continue;
    ensure(stand_in->type() == old.type(), "a stand-in has the type of what it replaces");
    rewriter.catch_up();
    rewriter.renewed_.push_back(stand_in->index());
  }
  if (rewriter.renewed_.empty()) return prune(std::move(rewriter.old_).finish());
  rewriter.catch_up();
  Graph rewritten = std::move(rewriter.old_.graph());
  rewritten.nodes = std::move(rewriter.new_).finish().nodes;
  for (NodeIndex* result : references(rewritten)) *result = rewriter.renewed_[*result];
  return prune(std::move(rewritten));
}

Value Rewriter::renewed(Value old) {
  catch_up();
  return {new_, renewed_[old.index()]};
}

void Rewriter::catch_up() {
  if (std::ssize(renewed_) == in_hand_) return;
  while (std::ssize(renewed_) < in_hand_) {
    const Value old{old_, static_cast<NodeIndex>(renewed_.size())};
    new_.set_origin(old.node().origin, old.node().backward);
    renewed_.push_back(copy(old).index());
  }
  if (in_hand_ < old_.node_count()) new_.set_origin(old_.node(in_hand_).origin, old_.node(in_hand_).backward);
}

void Rewriter::record_fusion(Origin first) {
  if (first < new_.origin()) old_.graph().fused.push_back({first, new_.origin()});
}

Value Rewriter::copy(Value old) {
  const Node& node = old.node();
  if (const auto* input = node.as<Input>()) return new_.input(input->name, node.type);
  if (const auto* parameter = node.as<Parameter>()) return new_.parameter(parameter->index, node.type);
  if (const auto* literal = node.as<Literal>()) return new_.literal(literal->tensor);
  const auto copied = [&](NodeIndex input) { return Value{new_, renewed_[input]}; };
  return new_.add(node.operation, transformed(node.inputs, copied), node.type);
}

std::vector<Value> Rewriter::renewed_inputs(Value old) {
  return transformed(old.node().inputs, [&](NodeIndex input) { return renewed({old_, input}); });
}

std::vector<NodeIndex> first_equivalents(const Graph& graph) {
  using Key = std::pmr::vector<std::int64_t>;
  std::pmr::monotonic_buffer_resource memory;
  std::pmr::unordered_map<Key, NodeIndex, HashOfNumbers> known(graph.nodes.size(), &memory);
  std::vector<NodeIndex> first;
  Key key;
  for (const Node& node : graph.nodes) {
    auto index = static_cast<NodeIndex>(first.size());
    if (const std::optional<Attributes> identity = identity_of(node)) {
      key.assign(identity->begin(), identity->end());
      for (const NodeIndex input : node.inputs) key.push_back(first[input]);
      key.insert(key.end(), node.type.shape.begin(), node.type.shape.end());
      key.insert(key.end(), {std::ssize(node.inputs), std::ssize(node.type.shape),
                             static_cast<std::int64_t>(node.type.element),
                             static_cast<std::int64_t>(node.operation.index())});
      index = known.try_emplace(key, index).first->second;
    }
    first.push_back(index);
  }
  return first;
}

Graph merge_repeats(Graph graph) {
  std::vector<NodeIndex> kept = first_equivalents(graph);
  std::pmr::monotonic_buffer_resource memory;
  std::pmr::unordered_map<std::array<std::int64_t, 3>, NodeIndex, HashOfNumbers> known(graph.nodes.size(),
                                                                                       &memory);
  for (NodeIndex index = 0; index < std::ssize(graph.nodes); ++index) {
    Node& node = graph.nodes[index];
    kept[index] = known.try_emplace({kept[index], node.origin, node.backward ? 1 : 0}, index).first->second;
    for (NodeIndex& input : node.inputs) input = kept[input];
  }
  for (NodeIndex* result : references(graph)) *result = kept[*result];
  return prune(std::move(graph));
}

}  // namespace troupe::graph
