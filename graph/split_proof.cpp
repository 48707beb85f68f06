#include "graph/split_proof.h"

#include <algorithm>
#include <unordered_set>

#include "graph/inspect.h"
#include "graph/single_row.h"

namespace troupe::graph {
namespace {

/// By node, whether it follows from an input or a weight.
std::vector<bool> variable_nodes(const Graph& graph) {
  std::vector<bool> variable;
  variable.reserve(graph.nodes.size());
  for (const Node& node : graph.nodes)
    variable.push_back(node.as<Input>() || node.as<Parameter>() || node.as<Opaque>() ||
                       reads_any(node, variable));
  return variable;
}

}  // namespace

SplitProof::SplitProof(const Graph& whole, const RowAnalysis& analysis, std::int64_t rows,
                       std::vector<std::string> split_inputs)
    : split_inputs_(std::move(split_inputs)), output_rows_(analysis.outputs) {
  SingleRow row = single_row(whole, analysis, rows, transformed(whole.outputs, &Output::node));
  for (const NodeIndex root : row.roots) row.graph.outputs.push_back({{}, root});
  const Graph graph = prune(std::move(row.graph));
  const std::vector<Number> numbers = numbers_.add(graph);
  for (std::size_t index = 0; index < graph.outputs.size(); ++index)
    outputs_.push_back({numbers[graph.outputs[index].node], whole.nodes[whole.outputs[index].node].origin});
  const std::vector<bool> variable = variable_nodes(graph);
  for (std::size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    if (variable[index] && !node.inputs.empty() && !node.is_view())
      steps_.push_back({numbers[index], node.origin});
  }
}

std::optional<Obstacle> SplitProof::check_outputs(const Graph& part, std::int64_t rows) const {
  const RowAnalysis analysis = analyse_rows(part, split_inputs_, rows);
  if (analysis.obstacle) return analysis.obstacle;
  const Numbered numbered = number(part, analysis, rows, transformed(part.outputs, &Output::node));
  for (std::size_t index = 0; index < outputs_.size(); ++index) {
    const bool lies_alike = rows == 1 || analysis.outputs[index] == output_rows_[index];
    if (!lies_alike || numbered.roots[index] != outputs_[index].number)
      return first_difference(numbered, outputs_[index]);
  }
  return std::nullopt;
}

std::variant<std::vector<NodeIndex>, Obstacle> SplitProof::find_outputs(const Graph& part,
                                                                        std::int64_t rows) const {
  const RowAnalysis analysis = analyse_rows(part, split_inputs_, rows);
  const std::vector<bool> variable = variable_nodes(part);
  std::vector<NodeIndex> candidates;
  for (NodeIndex index = 0; index < std::ssize(part.nodes); ++index) {
    if (variable[index] && !analysis.values[index].obstacle) candidates.push_back(index);
  }
  const Numbered numbered = number(part, analysis, rows, candidates);
  std::vector<NodeIndex> found;
  for (const Step& output : outputs_) {
    const auto match = std::ranges::find(numbered.roots, output.number);
    if (match == numbered.roots.end()) return first_difference(numbered, output);
    found.push_back(candidates[match - numbered.roots.begin()]);
  }
  return found;
}

SplitProof::Numbered SplitProof::number(const Graph& part, const RowAnalysis& analysis, std::int64_t rows,
                                        std::span<const NodeIndex> roots) const {
  const SingleRow row = single_row(part, analysis, rows, roots);
  Numbered numbered{.all = numbers_.find(row.graph)};
  for (const NodeIndex root : row.roots) numbered.roots.push_back(numbered.all[root]);
  return numbered;
}

Obstacle SplitProof::first_difference(const Numbered& part, const Step& output) const {
  const std::unordered_set<Number> shared{part.all.begin(), part.all.end()};
  const auto lacking =
      std::ranges::find_if(steps_, [&](const Step& step) { return !shared.contains(step.number); });
  return {(lacking != steps_.end() ? *lacking : output).origin, "depends on the number of rows"};
}

}  // namespace troupe::graph
