#include "graph/probes.h"

#include <numeric>
#include <ranges>
#include <set>
#include <utility>

#include "base/elements.h"
#include "graph/fuse.h"
#include "graph/inspect.h"

namespace troupe::graph {
namespace {

/// By model node and value: the lineage of the gradient that this node alone sends back.
using ShareLineages = std::map<std::pair<Origin, NodeIndex>, std::size_t>;

/// The values that get gradients from more than one model node.
std::set<NodeIndex> shared_values(std::span<const Signature> signatures) {
  const auto is_real = [](const Signature::Port& port) { return is_floating(port.type.element); };
  std::map<NodeIndex, Origin> first_readers;
  std::set<NodeIndex> shared;
  for (const Signature& signature : signatures) {
    if (std::ranges::none_of(signature.outputs, is_real)) continue;
    for (const Signature::Port& input : signature.inputs | std::views::filter(is_real)) {
      if (first_readers.try_emplace(input.node, signature.origin).first->second != signature.origin)
        shared.insert(input.node);
    }
  }
  return shared;
}

/// Has each watched node read its shared inputs through views of its own, whose gradients are its shares.
ShareLineages separate_uses(Graph& graph, std::span<const Signature> signatures,
                            const std::vector<bool>& watched) {
  const std::set<NodeIndex> shared = shared_values(signatures);
  std::vector<Node> nodes;
  std::vector<NodeIndex> renumbered;
  std::map<std::pair<Origin, NodeIndex>, NodeIndex> views;
  for (Node& node : graph.nodes) {
    for (NodeIndex& input : node.inputs) {
      const NodeIndex value = std::exchange(input, renumbered[input]);
      const bool is_own = !nodes[input].inputs.empty() && nodes[input].origin == node.origin;
      if (!watched[node.origin] || !shared.contains(value) || is_own || nodes[input].as<Literal>()) continue;
      const auto [view, is_new] = views.try_emplace({node.origin, value}, nodes.size());
      if (is_new) nodes.push_back({Reshape{}, {input}, nodes[input].type, node.origin});
      input = view->second;
    }
    renumbered.push_back(static_cast<NodeIndex>(nodes.size()));
    nodes.push_back(std::move(node));
  }
  graph.nodes = std::move(nodes);
  for (NodeIndex* reference : references(graph)) *reference = renumbered[*reference];

  ShareLineages uses;
  for (const auto& [use, view] : views) {
    uses[use] = graph.lineages.size();
    graph.lineages.push_back({view});
  }
  return uses;
}

/// Copies what probes need from the unfused model into the graph that really runs.
class ProbeInserter {
 public:
  ProbeInserter(Graph graph, Graph unfused)
      : graph_(std::move(graph)),
        unfused_(std::move(unfused)),
        own_count_(static_cast<NodeIndex>(graph_.nodes.size())),
        insertion_points_(own_count_) {
    std::iota(insertion_points_.begin(), insertion_points_.end(), 0);
  }

  /// A gradient is taken over only where it is sure to have the unfused terms. That is not so for a view,
  /// which readers may bypass, or for a later value that a pass found equal to an earlier one.
  void match(const std::set<NodeIndex>& ports) {
    std::set<NodeIndex> seen;
    for (NodeIndex index = 0; index < std::ssize(graph_.lineages); ++index) {
      const auto [value, gradient] = graph_.lineages[index];
      const Lineage& unfused = unfused_.lineages[index];
      if (value == Lineage::lost) continue;
      places_.try_emplace(unfused.value, value);
      const bool is_sure =
          seen.insert(value).second && ports.contains(index) && !graph_.nodes[value].is_view();
      if (is_sure && gradient != Lineage::lost && unfused.gradient != Lineage::lost)
        places_.try_emplace(unfused.gradient, gradient);
    }
  }

  void probe_forward(const Signature& signature) {
    const auto value_of = [&](NodeIndex lowered) { return unfused_.lineages[lowered].value; };
    gather(signature.inputs, {signature.origin, Probe::Role::input}, value_of);
    gather(signature.outputs, {signature.origin, Probe::Role::output}, value_of);
    finish_group(signature.origin, false);
  }

  void probe_backward(const Signature& signature, const ShareLineages& uses) {
    gather(signature.outputs, {signature.origin, Probe::Role::output_gradient},
           [&](NodeIndex lowered) { return unfused_.lineages[lowered].gradient; });
    if (group_.empty()) return;
    gather(signature.inputs, {signature.origin, Probe::Role::input_gradient}, [&](NodeIndex lowered) {
      const auto use = uses.find({signature.origin, lowered});
      return unfused_.lineages[use != uses.end() ? use->second : lowered].gradient;
    });
    finish_group(signature.origin, true);
  }

  /// Moves each group to just after the last value that it reads, so that it holds none for long.
  ProbedGraph finish() && {
    std::vector<NodeIndex> order(graph_.nodes.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](NodeIndex index) { return insertion_points_[index]; });
    graph_.lineages.clear();
    const std::vector<NodeIndex> renumbered = keep_nodes(graph_, order);
    for (Probe& probe : probes_) probe.copy = renumbered[probe.copy];
    return {std::move(graph_), std::move(probes_),
            transformed(order, [&](NodeIndex index) { return index >= own_count_; })};
  }

 private:
  void gather(std::span<const Signature::Port> ports, Probe probe,
              const std::function<NodeIndex(NodeIndex)>& in_unfused) {
    for (const Signature::Port& port : ports) {
      if (const std::optional<NodeIndex> source = copy_from_unfused(in_unfused(port.node))) {
        probe.name = port.name;
        probe.type = {graph_.nodes[*source].type.element, port.type.shape};
        group_.emplace_back(probe, *source);
      }
      ++probe.position;
    }
  }

  /// Nothing if there is no such value, or if getting it would call a user's routine a second time.
  std::optional<NodeIndex> copy_from_unfused(NodeIndex wanted) {
    if (wanted == Lineage::lost) return std::nullopt;
    std::set<NodeIndex> missing;
    for (std::vector open{wanted}; !open.empty();) {
      const NodeIndex index = open.back();
      open.pop_back();
      if (places_.contains(index) || !missing.insert(index).second) continue;
      if (unfused_.nodes[index].as<Opaque>()) return std::nullopt;
      open.insert(open.end(), unfused_.nodes[index].inputs.begin(), unfused_.nodes[index].inputs.end());
    }
    for (const NodeIndex index : missing) {
      Node node = unfused_.nodes[index];
      for (NodeIndex& input : node.inputs) input = place_as_in_unfused(input);
      node.origin = earliest_place(node.inputs, node.origin, node.backward);
      places_[index] = append(std::move(node));
    }
    return places_.at(wanted);
  }

  /// Under mixed precision, a fused operation may give another type than its parts do.
  NodeIndex place_as_in_unfused(NodeIndex value) {
    const NodeIndex place = places_.at(value);
    const Node& node = graph_.nodes[place];
    const Node& unfused = unfused_.nodes[value];
    if (node.type.element == unfused.type.element) return place;
    return append({kernels::Cast{}, {place}, unfused.type, node.origin, node.backward});
  }

  /// The origin nearest to `origin` that the values have reached, on their way forward or back.
  Origin earliest_place(std::span<const NodeIndex> values, Origin origin, bool backward) const {
    for (const NodeIndex value : values) {
      const Node& node = graph_.nodes[value];
      if (node.inputs.empty() || node.backward != backward) continue;
      origin = backward ? std::min(origin, node.origin) : std::max(origin, node.origin);
    }
    return origin;
  }

  void finish_group(Origin subject, bool backward) {
    const std::vector<NodeIndex> sources = transformed(group_, &std::pair<Probe, NodeIndex>::second);
    const Origin origin = earliest_place(sources, subject, backward);
    for (auto& [probe, source] : group_) {
      // Nothing is launched for an empty tensor, so any byte stands in.
      if (element_count(probe.type.shape) == 0) {
        const Tensor byte = Tensor::of<std::uint8_t>({}, {0});
        source = append({Literal{byte}, {}, byte.type()});
      }
      probe.copy = append({kernels::Cast{}, {source}, graph_.nodes[source].type, origin, backward});
      probe.ends_group = &probe == &group_.back().first;
      probes_.push_back(probe);
    }
    group_.clear();
    insertion_points_.resize(graph_.nodes.size(), insertion_point_);
  }

  NodeIndex append(Node node) {
    for (const NodeIndex input : node.inputs) {
      if (input < own_count_) insertion_point_ = std::max(insertion_point_, input);
    }
    graph_.nodes.push_back(std::move(node));
    return static_cast<NodeIndex>(graph_.nodes.size()) - 1;
  }

  Graph graph_;
  Graph unfused_;
  NodeIndex own_count_;
  std::map<NodeIndex, NodeIndex> places_;    ///< Of the unfused values in the graph.
  std::vector<NodeIndex> insertion_points_;  ///< By node: the graph's own node that it is, or is to follow.
  NodeIndex insertion_point_ = 0;
  std::vector<std::pair<Probe, NodeIndex>> group_;  ///< Each with the value to copy.
  std::vector<Probe> probes_;
};

}  // namespace

ProbedGraph add_probes(Graph lowered, std::span<const Signature> signatures, const std::vector<bool>& watched,
                       const Completion& complete) {
  for (NodeIndex index = 0; index < std::ssize(lowered.nodes); ++index) lowered.lineages.push_back({index});
  Graph unfused = lowered;
  unfused.keeps_lineages = true;
  const ShareLineages uses = separate_uses(unfused, signatures, watched);
  ProbeInserter inserter{complete(fuse(prune(std::move(lowered)))), complete(std::move(unfused))};

  std::set<NodeIndex> outputs;
  for (const Signature& signature : signatures) {
    for (const Signature::Port& output : signature.outputs) outputs.insert(output.node);
  }
  inserter.match(outputs);
  const auto is_watched =
      std::views::filter([&](const Signature& signature) { return watched[signature.origin]; });
  for (const Signature& signature : signatures | is_watched) inserter.probe_forward(signature);
  for (const Signature& signature : signatures | std::views::reverse | is_watched)
    inserter.probe_backward(signature, uses);
  return std::move(inserter).finish();
}

}  // namespace troupe::graph
