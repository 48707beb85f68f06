#pragma once

#include "graph/decoder/causal_graph.h"

namespace troupe::graph {

/// The same type for another number of tokens, which lie at `stride`. With no axis to hold them, it is flat.
TensorType resized(TensorType type, std::int64_t stride, std::int64_t from, std::int64_t to);

/// Rebuilds the values of a causal graph that depend on no token, for a list of tokens at any positions.
///
/// A value that has room for the tokens is a function of the position. Its formula is followed back to where
/// the positions come from: counting becomes the positions themselves, and a table is read at them.
class PositionRewriter {
 public:
  /// `old` has the causal graph, and `positions` belongs to the new one.
  PositionRewriter(const CausalGraph& causal, Builder& old, Value positions)
      : causal_(causal), old_(old), positions_(positions) {}

  /// `stride` is where the value has room for the tokens, or 0 to have it whole.
  Value rewrite(NodeIndex node, std::int64_t stride);

 private:
  Value copy(Value x);
  Value at_positions(Value x, std::int64_t stride);
  std::optional<Value> as_count(Value x);
  std::optional<Value> as_lookup(Value x, RowDigit digit);
  Value add_like(Value x, const Operation& operation, const std::vector<Value>& inputs,
                 const TensorType& type);
  Value look_up(Value table, std::int64_t axis, std::int64_t first);

  const CausalGraph& causal_;
  Builder& old_;
  Value positions_;
  std::map<std::pair<NodeIndex, std::int64_t>, Value> known_;
  int depth_ = 0;
};

}  // namespace troupe::graph
