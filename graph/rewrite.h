#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "graph/builder.h"

namespace troupe::graph {

/// Copies a graph node by node, while a rule puts other formulas in place of some. Nothing is copied until a
/// rule asks for it, since most rules find nothing in most graphs.
class Rewriter : Immovable {
 public:
  /// Looks at a value of the old graph, and perhaps gives its stand-in, built from `renewed` values. What it
  /// builds has the old value's origin.
  using Rule = std::function<std::optional<Value>(Rewriter& rewriter, Value old)>;

  /// The result is pruned.
  static Graph apply(Graph graph, const Rule& rule);

  /// The stand-in of a value that comes before the one in hand.
  Value renewed(Value old);

  std::vector<Value> renewed_inputs(Value old);

  /// For a stand-in that reads no renewed value.
  Builder& builder() {
    catch_up();
    return new_;
  }

  /// How often a value is read, be it as an input of a node or as a result of the graph.
  int readers(Value old) const { return readers_[old.index()]; }

  /// Notes that the stand-in being built does the work of the model nodes from `first` on.
  void record_fusion(Origin first);

 private:
  explicit Rewriter(Graph graph);

  void catch_up();
  Value copy(Value old);

  std::vector<int> readers_;
  Builder old_;
  Builder new_;
  NodeIndex in_hand_ = 0;
  std::vector<NodeIndex> renewed_;
};

/// For each node, the first that is sure to compute the same, whatever its origin.
std::vector<NodeIndex> first_equivalents(const Graph& graph);

/// Computes once what an origin computes twice in one direction. Sharing among origins would trade cheap work
/// for transfers, and sharing between the directions for saved activations.
Graph merge_repeats(Graph graph);

}  // namespace troupe::graph
