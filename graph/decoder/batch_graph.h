#pragma once

#include "graph/decoder/causal_graph.h"
#include "graph/probes.h"

namespace troupe::graph {

/// The sizes of a micro-batch, which is a flat list of tokens from any sequences.
struct BatchShape {
  std::int64_t tokens = 1;

  /// After how many of them a next token is chosen. If that is all of them, they keep their order.
  std::int64_t sampled = 1;

  /// Only one sequence can be in the middle of its prompt.
  std::int64_t sequences() const { return std::min(tokens, sampled + 1); }

  friend auto operator<=>(const BatchShape&, const BatchShape&) = default;
};

/// The inputs and the output of a batch's graph. kernels/primitives.h says what they hold.
namespace batch {
inline constexpr std::string_view tokens = "tokens";
inline constexpr std::string_view positions = "positions";
inline constexpr std::string_view sequences = "sequences";
inline constexpr std::string_view slots = "slots";
inline constexpr std::string_view tables = "page tables";
inline constexpr std::string_view sampled = "sampled";  ///< Places among the tokens.
inline constexpr std::string_view settings = "sampling settings";
inline constexpr std::string_view seen = "seen tokens";
inline constexpr std::string_view chosen = "chosen tokens";
}  // namespace batch

/// The types of those inputs.
std::map<std::string, TensorType, std::less<>> batch_inputs(BatchShape shape, std::int64_t context,
                                                            std::int64_t vocabulary);

/// The causal graph for such a batch: attention goes through pages, and only the sampled tokens go on from
/// the last attention. `watched` are the signatures of the model nodes to probe.
ProbedGraph batch_graph(const CausalGraph& causal, BatchShape shape, std::int64_t context,
                        std::int64_t page_count, std::span<const Signature> watched = {});

}  // namespace troupe::graph
