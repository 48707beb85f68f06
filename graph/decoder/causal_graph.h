#pragma once

#include "graph/decoder/prompt_graph.h"
#include "graph/rows.h"
#include "troupe/error.h"
#include "troupe/precision.h"

namespace troupe::graph {

/// A graph for one sequence, with the proof that its tokens meet only in causal attention.
struct CausalGraph {
  Graph graph;  ///< Fused, and complete for inference.
  std::int64_t length = 0;
  RowAnalysis tokens;
  std::vector<NodeIndex> first_equivalents;
  std::map<NodeIndex, std::int64_t> windows;  ///< Of each self-attention; see kernels::PagedAttention.
  std::int64_t vocabulary = 0;

  bool holds_tokens(NodeIndex node) const { return tokens.values[node].stride != 0; }
};

/// A mask can be proved for a shorter context alone.
class ContextTooLong : public Refusal {
 public:
  using Refusal::Refusal;
};

/// `lowered` is from a PromptLowering. Throws Refusal, with the node and the reason, unless it has a proof.
CausalGraph prove_causal(const Model& model, Graph lowered, std::int64_t length, Precision precision);

}  // namespace troupe::graph
