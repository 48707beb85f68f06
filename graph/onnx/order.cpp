// Sorts the nodes of a source graph.

#include <set>
#include <unordered_map>

#include "base/lists.h"
#include "graph/onnx/source.h"

namespace troupe::graph::importer {
namespace {

using Producers = std::vector<std::vector<std::size_t>>;

const std::string& label_of(const SourceNode& node) {
  return node.name.empty() ? node.operator_type : node.name;
}

/// Depth first from each node in turn, which leaves a sorted graph as it is. A chain may be as long as the
/// model, so it keeps its own stack.
std::vector<std::size_t> producers_first(const std::vector<SourceNode>& nodes, const Producers& producers) {
  enum class State : std::uint8_t { unseen, open, placed };
  std::vector<State> states(nodes.size());
  std::vector<std::size_t> followed(nodes.size());
  std::vector<std::size_t> order;
  std::vector<std::size_t> path;
  for (std::size_t root = 0; root < nodes.size(); ++root) {
    if (states[root] == State::unseen) path.push_back(root);
    while (!path.empty()) {
      const std::size_t node = path.back();
      states[node] = State::open;
      if (followed[node] == producers[node].size()) {
        states[node] = State::placed;
        order.push_back(node);
        path.pop_back();
        continue;
      }
      const std::size_t producer = producers[node][followed[node]++];
      if (states[producer] == State::open) {
        std::vector<std::string> cycle;
        for (auto member = std::ranges::find(path, producer); member != path.end(); ++member) {
          cycle.push_back(label_of(nodes[*member]));
        }
        refuse("its graph has a cycle, through {}", quote_all(cycle));
      }
      if (states[producer] == State::unseen) path.push_back(producer);
    }
  }
  return order;
}

/// The node's inputs, and what its branches take from around them.
std::vector<std::string> names_read_by(const SourceNode& node, const std::vector<SourceTensor>& tensors) {
  std::vector<std::string> names = node.inputs;
  for (const auto& [name, attribute] : node.attributes) {
    if (const auto* branch = std::get_if<std::shared_ptr<SourceGraph>>(&attribute)) {
      const std::vector<std::string> captured = sort_nodes(**branch, tensors);
      names.insert(names.end(), captured.begin(), captured.end());
    }
  }
  return names;
}

}  // namespace

std::vector<std::string> sort_nodes(SourceGraph& graph, const std::vector<SourceTensor>& tensors) {
  std::unordered_map<std::string, std::optional<std::size_t>> definitions{{"", std::nullopt}};
  for (const std::string& input : graph.inputs) definitions[input];
  for (const TensorIndex tensor : graph.initializers) definitions[tensors[tensor].name];
  for (std::size_t node = 0; node < graph.nodes.size(); ++node) {
    for (const std::string& output : graph.nodes[node].outputs) {
      if (!output.empty() && !definitions.emplace(output, node).second) {
        refuse("the value {} is defined twice, the second time by {}", quote(output),
               quote(label_of(graph.nodes[node])));
      }
    }
  }

  std::set<std::string> captured;
  Producers producers(graph.nodes.size());
  for (std::size_t node = 0; node < graph.nodes.size(); ++node) {
    for (const std::string& name : names_read_by(graph.nodes[node], tensors)) {
      const auto definition = definitions.find(name);
      if (definition == definitions.end()) {
        captured.insert(name);
      } else if (definition->second) {
        producers[node].push_back(*definition->second);
      }
    }
  }
  for (const std::string& output : graph.outputs) {
    if (!definitions.contains(output)) captured.insert(output);
  }

  graph.nodes = transformed(producers_first(graph.nodes, producers),
                            [&](std::size_t node) { return std::move(graph.nodes[node]); });
  return {captured.begin(), captured.end()};
}

}  // namespace troupe::graph::importer
