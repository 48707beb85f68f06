#pragma once

#include "graph/model.h"

namespace troupe::graph {

/// A dense copy of one of a model node's tensors, made to be looked at.
struct Probe {
  /// An input's gradient is this node's share of it. An output's is the sum over all that read it.
  enum class Role : std::uint8_t { input, output, output_gradient, input_gradient };

  Origin subject = 0;
  Role role = Role::input;
  int position = 0;  ///< Among the inputs or outputs that are present.
  std::string name;
  TensorType type;
  NodeIndex copy = 0;
  bool ends_group = false;  ///< A node's probes of one direction follow each other, causes first.

  bool is_backward() const { return role >= Role::output_gradient; }
  bool is_cause() const { return role == Role::input || role == Role::output_gradient; }
};

struct ProbedGraph {
  Graph graph;
  std::vector<Probe> probes;
  std::vector<bool> is_added;  ///< By node.
};

/// Adds a loss and a backward pass, or does nothing.
using Completion = std::function<Graph(Graph)>;

/// `complete(fuse(lowered))`, with probes on the tensors of the `watched` nodes. `lowered` is unpruned.
///
/// The passes run just as they would without probes, which are added afterwards, so no result changes. A
/// probe copies the value that the graph really computes. One that fusion did away with is computed on the
/// side, as the model spells it, from the nearest values that are left.
ProbedGraph add_probes(Graph lowered, std::span<const Signature> signatures, const std::vector<bool>& watched,
                       const Completion& complete);

}  // namespace troupe::graph
