#include "graph/graph.h"

namespace troupe::graph {
namespace {

void add_lineages(Graph& graph, std::vector<NodeIndex*>& places) {
  for (Lineage& lineage : graph.lineages) {
    if (lineage.value != Lineage::lost) places.push_back(&lineage.value);
    if (lineage.gradient != Lineage::lost) places.push_back(&lineage.gradient);
  }
}

}  // namespace

std::vector<NodeIndex*> results(Graph& graph) {
  std::vector<NodeIndex*> roots;
  roots.reserve(graph.outputs.size() + graph.statistics.size() + graph.gradients.size());
  for (Output& output : graph.outputs) roots.push_back(&output.node);
  for (Assignment& statistic : graph.statistics) roots.push_back(&statistic.node);
  for (Assignment& gradient : graph.gradients) roots.push_back(&gradient.node);
  if (graph.keeps_lineages) add_lineages(graph, roots);
  return roots;
}

std::vector<NodeIndex*> references(Graph& graph) {
  std::vector<NodeIndex*> places = results(graph);
  if (!graph.keeps_lineages) add_lineages(graph, places);
  return places;
}

Graph prune(Graph graph) {
  std::vector<bool> needed(graph.nodes.size());
  for (const NodeIndex* root : results(graph)) needed[*root] = true;
  for (std::size_t index = graph.nodes.size(); index-- > 0;) {
    if (!needed[index]) continue;
    for (const NodeIndex input : graph.nodes[index].inputs) needed[input] = true;
  }

  std::vector<Node> kept;
  std::vector<NodeIndex> renumbered(graph.nodes.size(), Lineage::lost);
  for (std::size_t index = 0; index < graph.nodes.size(); ++index) {
    if (!needed[index]) continue;
    renumbered[index] = static_cast<NodeIndex>(kept.size());
    kept.push_back(std::move(graph.nodes[index]));
    for (NodeIndex& input : kept.back().inputs) input = renumbered[input];
  }
  for (NodeIndex* place : references(graph)) *place = renumbered[*place];
  graph.nodes = std::move(kept);
  return graph;
}

}  // namespace troupe::graph
