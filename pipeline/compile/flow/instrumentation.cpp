#include "pipeline/compile/flow/instrumentation.h"

#include <set>

#include "base/errors.h"
#include "base/text.h"
#include "graph/fuse.h"
#include "graph/pattern.h"

namespace troupe::pipeline {
namespace {

bool pattern_names(const std::string& pattern, const graph::ModelNode& node) {
  return std::ranges::any_of(
      std::array{&node.name, &node.operator_type, &node.module_path},
      [&](const std::string* label) { return !label->empty() && graph::pattern_matches(pattern, *label); });
}

[[noreturn]] void refuse_pattern(const std::string& pattern, const graph::Model& model) {
  std::set<std::string> types;
  for (const graph::ModelNode& node : model.nodes) types.insert(node.operator_type);
  refuse(
      "the pattern {} matches no node's name, operator type or module path; a * stands for any text, and "
      "the model has {}",
      quote(pattern), quote_all(std::vector(types.begin(), types.end())));
}

/// What is added costs nothing in the planner's eyes, so that it chooses as it would without it.
Dataflow probed_flow(const graph::ProbedGraph& probed) {
  Dataflow flow = make_dataflow(probed.graph);
  std::map<graph::NodeIndex, int> probes;
  for (const graph::Probe& probe : probed.probes) probes.emplace(probe.copy, probes.size());
  for (Dataflow::Operation& operation : flow.operations) {
    if (!operation.node || !probed.is_added[*operation.node]) continue;
    operation.cost = {};
    if (const auto probe = probes.find(*operation.node); probe != probes.end()) {
      operation.probe = probe->second;
      operation.floating = false;
    }
  }
  return flow;
}

}  // namespace

Instrumentation::Instrumentation(const graph::Model& model, const Observation& observation) {
  if (observation.trace.empty() && observation.dump.empty() && !observation.check_finite) return;
  dumped_.resize(model.nodes.size());
  for (const std::string& pattern : observation.dump) {
    bool found = false;
    for (std::size_t index = 0; index < model.nodes.size(); ++index) {
      if (pattern_names(pattern, model.nodes[index])) dumped_[index] = found = true;
    }
    if (!found) refuse_pattern(pattern, model);
  }
  watched_ = observation.check_finite ? std::vector(model.nodes.size(), true) : dumped_;
}

Dataflow Instrumentation::flow(const Lowering& lower, graph::Binding binding,
                               const graph::Completion& complete) const {
  if (!is_asked_for()) return make_dataflow(complete(graph::fuse(lower(binding))));
  std::vector<graph::Signature> signatures;
  binding.signatures = &signatures;
  graph::Graph lowered = lower(binding);
  graph::ProbedGraph probed =
      std::ranges::find(watched_, true) == watched_.end()
          ? graph::ProbedGraph{complete(graph::fuse(graph::prune(std::move(lowered))))}
          : graph::add_probes(std::move(lowered), signatures, watched_, complete);
  return flow(std::move(probed), std::move(signatures));
}

Dataflow Instrumentation::flow(graph::ProbedGraph probed, std::vector<graph::Signature> signatures) const {
  Dataflow flow = probed.is_added.empty() ? make_dataflow(probed.graph) : probed_flow(probed);
  if (is_asked_for())
    flow.notes = std::make_shared<const NodeNotes>(
        NodeNotes{std::move(signatures), std::move(probed.probes), dumped_});
  return flow;
}

}  // namespace troupe::pipeline
