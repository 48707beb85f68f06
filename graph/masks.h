#pragma once

#include <array>
#include <map>
#include <optional>
#include <vector>

#include "graph/builder.h"

namespace troupe::graph {

/// Finds out which constant attention masks are causal, however an exporter spelt them.
class MaskReader {
 public:
  explicit MaskReader(const Graph& graph);

  /// Where the formulas to ask about are built. The graph's nodes keep their indices in it.
  Builder& builder() { return builder_; }

  /// The diagonal beyond which an additive mask hides all keys, if it does nothing else and leaves each query
  /// a key. The mask broadcasts to [.., queries, keys].
  std::optional<std::int64_t> diagonal_of(Value mask, std::int64_t queries, std::int64_t keys);

 private:
  std::optional<std::int64_t> read_diagonal(Value small, std::int64_t queries, std::int64_t keys);

  /// A constant with size 1 along each axis that it does not vary on, unless that would take long to find.
  std::optional<Value> compact(Value x, int depth);
  std::optional<Value> compact_operands(Value x, int depth);

  Builder builder_;
  std::vector<NodeIndex> first_equivalents_;
  std::map<NodeIndex, std::optional<Value>> compacted_;
  std::map<std::array<std::int64_t, 3>, std::optional<std::int64_t>> diagonals_;  ///< By the arguments.
};

}  // namespace troupe::graph
