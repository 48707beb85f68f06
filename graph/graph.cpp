#include "graph/graph.h"

#include "graph/inspect.h"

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

std::vector<NodeIndex> keep_nodes(Graph& graph, const std::vector<NodeIndex>& order) {
  std::vector<Node> kept;
  kept.reserve(order.size());
  std::vector<NodeIndex> renumbered(graph.nodes.size(), Lineage::lost);
  for (const NodeIndex index : order) {
    renumbered[index] = static_cast<NodeIndex>(kept.size());
    kept.push_back(std::move(graph.nodes[index]));
    for (NodeIndex& input : kept.back().inputs) input = renumbered[input];
  }
  for (NodeIndex* place : references(graph)) *place = renumbered[*place];
  graph.nodes = std::move(kept);
  return renumbered;
}

Graph prune(Graph graph) {
  std::vector<bool> needed(graph.nodes.size());
  for (const NodeIndex* root : results(graph)) needed[*root] = true;
  std::vector<NodeIndex> order;
  for (auto index = static_cast<NodeIndex>(graph.nodes.size()); index-- > 0;) {
    if (!needed[index]) continue;
    order.push_back(index);
    for (const NodeIndex input : graph.nodes[index].inputs) needed[input] = true;
  }
  if (order.size() < graph.nodes.size()) keep_nodes(graph, {order.rbegin(), order.rend()});
  return graph;
}

}  // namespace troupe::graph
