#pragma once

#include "graph/probes.h"
#include "pipeline/compile/flow/dataflow.h"
#include "troupe/observation.h"

namespace troupe::pipeline {

/// What traces and dumps need to know of the model's nodes, under one binding.
struct NodeNotes {
  std::vector<graph::Signature> signatures;  ///< In the order of the nodes.
  std::vector<graph::Probe> probes;
  std::vector<bool> dumped;  ///< By node. The others' probes serve only to check that they are finite.
};

/// What an Observation asks of the compiler. By default, nothing.
class Instrumentation {
 public:
  Instrumentation() = default;

  /// Throws Refusal for a pattern that matches no node.
  Instrumentation(const graph::Model& model, const Observation& observation);

  bool is_asked_for() const { return !watched_.empty(); }

  using Lowering = std::function<graph::Graph(const graph::Binding& binding)>;

  /// The dataflow of `complete(fuse(lower(binding)))`, with notes and probes.
  Dataflow flow(const Lowering& lower, graph::Binding binding, const graph::Completion& complete) const;

  /// By model node, whether to probe it. It may be empty.
  const std::vector<bool>& watched() const { return watched_; }

  /// For a graph that has those probes already.
  Dataflow flow(graph::ProbedGraph probed, std::vector<graph::Signature> signatures = {}) const;

 private:
  std::vector<bool> dumped_;
  std::vector<bool> watched_;
};

}  // namespace troupe::pipeline
