#include "pipeline/train/index_check.h"

#include <set>

#include "base/copy_bytes.h"
#include "base/elements.h"
#include "base/errors.h"
#include "base/lists.h"
#include "base/text.h"
#include "graph/builder.h"
#include "graph/inspect.h"

namespace troupe::pipeline {
namespace {

/// Indices that take more are left to the devices.
constexpr std::int64_t index_elements_max = std::int64_t{1} << 26;

/// By node: whether the host can compute it from the data, with no pass through the model's layers.
std::vector<bool> follows_from_data(const graph::Graph& graph, const Examples& examples) {
  std::vector<bool> follows;
  for (const graph::Node& node : graph.nodes) {
    bool can = element_count(node.type.shape) <= index_elements_max &&
               std::ranges::all_of(node.inputs, [&](graph::NodeIndex input) { return follows[input]; });
    if (const auto* input = node.as<graph::Input>()) can = can && examples.tensors.contains(input->name);
    if (node.as<graph::Parameter>()) can = can && !is_floating(node.type.element);
    follows.push_back(can && !node.as<graph::Opaque>() && !graph::is_product(node) &&
                      !node.as<kernels::Attention>() && !node.as<kernels::Dequantize>());
  }
  return follows;
}

struct IndexedAxis {
  std::int64_t size = 0;
  bool wraps = false;
};

/// The axis that a node's second input indexes, if it does.
std::optional<IndexedAxis> indexed_axis(const graph::Graph& graph, const graph::Node& node) {
  if (node.inputs.empty()) return std::nullopt;
  const Shape& shape = graph.nodes[node.inputs.front()].type.shape;
  if (const auto* gather = node.as<kernels::Gather>()) return {{shape[gather->axis], gather->wraps}};
  if (const auto* scatter = node.as<kernels::Scatter>()) return {{shape[scatter->axis], true}};
  if (const auto* likelihood = node.as<kernels::LogLikelihood>()) return {{shape.back(), likelihood->wraps}};
  return std::nullopt;
}

/// The same values, each once: an embedding's indices are broadcast over its width.
graph::NodeIndex before_rearranging(const graph::Graph& graph, graph::NodeIndex index) {
  while (graph.nodes[index].is_view() && !graph.nodes[index].as<graph::Slice>())
    index = graph.nodes[index].inputs.front();
  return index;
}

void mark_sources(std::span<const graph::Node> nodes, std::vector<bool>& marked) {
  for (std::size_t index = nodes.size(); index-- > 0;) {
    if (!marked[index]) continue;
    for (const graph::NodeIndex input : nodes[index].inputs) marked[input] = true;
  }
}

/// Rows outside [first, end) become copies of row `first`.
Tensor with_only_rows(const Tensor& tensor, std::int64_t first, std::int64_t end) {
  Tensor result{tensor.type()};
  for (std::int64_t row = 0; row < tensor.shape().front(); ++row)
    copy_bytes(tensor.rows(row >= first && row < end ? row : first, 1).bytes(), result.rows(row, 1).bytes());
  return result;
}

}  // namespace

IndexCheck::IndexCheck(const graph::Graph& graph, const Objective& objective, const Examples& examples)
    : batch_(examples.batch) {
  const graph::Model& model = objective.model();
  const std::vector<bool> follows = follows_from_data(graph, examples);
  std::vector<bool> needed(graph.nodes.size());
  std::set<std::tuple<graph::NodeIndex, std::int64_t, bool>> seen;
  for (const graph::Node& node : graph.nodes) {
    const std::optional<IndexedAxis> axis = indexed_axis(graph, node);
    if (!axis) continue;
    const graph::NodeIndex indices = before_rearranging(graph, node.inputs[1]);
    if (!follows[indices] || !seen.emplace(indices, axis->size, axis->wraps).second) continue;
    needed[indices] = true;
    std::string reader =
        node.as<kernels::LogLikelihood>() ? "the loss" : "node " + quote(model.nodes[node.origin].name);
    lookups_.push_back({indices, axis->wraps ? -axis->size : 0, axis->size, std::move(reader)});
  }
  mark_sources(graph.nodes, needed);

  std::vector<graph::NodeIndex> renumbered(graph.nodes.size());
  for (std::size_t index = 0; index < graph.nodes.size(); ++index) {
    if (!needed[index]) continue;
    renumbered[index] = static_cast<graph::NodeIndex>(nodes_.size());
    graph::Node& node = nodes_.emplace_back(graph.nodes[index]);
    for (graph::NodeIndex& input : node.inputs) input = renumbered[input];
    if (const auto* input = node.as<graph::Input>()) inputs_.push_back(input->name);
    if (const auto* parameter = node.as<graph::Parameter>()) {
      const io::StoredTensor table{node.type, model.parameters[parameter->index].read};
      node.operation = graph::Literal{io::load(table)};
    }
  }
  for (Lookup& lookup : lookups_) lookup.indices = renumbered[lookup.indices];
}

std::optional<IndexCheck::Finding> IndexCheck::find(const Tensors& inputs) const {
  std::optional<Finding> finding;
  visit_indices(inputs, [&](const Lookup& lookup, std::span<const std::int64_t> indices) {
    const auto bad = std::ranges::find_if(
        indices, [&](std::int64_t index) { return index < lookup.least || index >= lookup.size; });
    if (bad == indices.end()) return false;
    finding.emplace().inputs = inputs_of(lookup);
    finding->problem = fmt::format("the index {} is out of range for {}, which takes 0 to {}", *bad,
                                   lookup.reader, lookup.size - 1);
    if (std::ranges::any_of(finding->inputs, [&](const std::string& name) { return batch_.has(name); }))
      finding->row = row_of(inputs, lookup, bad - indices.begin(), *bad);
    return true;
  });
  return finding;
}

void IndexCheck::visit_indices(
    const Tensors& inputs,
    const std::function<bool(const Lookup&, std::span<const std::int64_t>)>& visit) const {
  graph::Builder builder{[&](const graph::Node& node) { return inputs.at(node.as<graph::Input>()->name); }};
  std::vector<graph::Value> values;
  for (const Lookup& lookup : lookups_) {
    // No sooner than need be, since adding a node may fold a lookup that has not been checked.
    while (std::ssize(values) <= lookup.indices) {
      const graph::Node& node = nodes_[values.size()];
      const auto operands = transformed(node.inputs, [&](graph::NodeIndex input) { return values[input]; });
      values.push_back(builder.add(node.operation, operands, node.type));
    }
    const Tensor indices = builder.evaluate(values[lookup.indices]);
    if (visit(lookup, indices.values<std::int64_t>())) return;
  }
}

std::vector<std::string> IndexCheck::inputs_of(const Lookup& lookup) const {
  std::vector<bool> sources(nodes_.size());
  sources[lookup.indices] = true;
  mark_sources(nodes_, sources);
  std::vector<std::string> names;
  for (std::size_t index = 0; index < nodes_.size(); ++index) {
    if (const auto* input = nodes_[index].as<graph::Input>(); input && sources[index])
      names.push_back(input->name);
  }
  return names;
}

/// The indices may be flattened or transposed, so it bisects: the row is the one that keeps the bad index in
/// its place when all others are replaced.
std::optional<std::int64_t> IndexCheck::row_of(const Tensors& inputs, const Lookup& lookup,
                                               std::size_t position, std::int64_t index) const {
  const auto recurs = [&](std::int64_t first, std::int64_t end) {
    Tensors fewer = inputs;
    for (auto& [name, tensor] : fewer) {
      if (batch_.has(name)) tensor = with_only_rows(tensor, first, end);
    }
    bool is_there = false;
    visit_indices(fewer, [&](const Lookup& visited, std::span<const std::int64_t> indices) {
      return &visited == &lookup && (is_there = indices[position] == index, true);
    });
    return is_there;
  };
  const auto with_rows =
      std::ranges::find_if(inputs, [&](const auto& named) { return batch_.has(named.first); });
  std::int64_t first = 0;
  for (std::int64_t end = with_rows->second.shape().front(); end - first > 1;) {
    const std::int64_t middle = (first + end) / 2;
    (recurs(first, middle) ? end : first) = middle;
  }
  return recurs(first, first + 1) ? std::optional{first} : std::nullopt;
}

}  // namespace troupe::pipeline
