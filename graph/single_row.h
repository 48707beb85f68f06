#pragma once

#include <span>
#include <vector>

#include "graph/rows.h"

namespace troupe::graph {

/// What a graph computes for one of its rows. It cannot be run if it has a user's routines.
struct SingleRow {
  Graph graph;
  std::vector<NodeIndex> roots;  ///< Where the values that were asked for are in it.
};

/// Restricts the `roots` of `graph`, none of which has an obstacle, to the first of its `rows`. What lowering
/// spells in another way for one row, such as a lookup of a single index, is always spelt in that way.
SingleRow single_row(const Graph& graph, const RowAnalysis& analysis, std::int64_t rows,
                     std::span<const NodeIndex> roots);

}  // namespace troupe::graph
