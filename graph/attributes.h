#pragma once

#include <optional>
#include <vector>

#include "graph/graph.h"

namespace troupe::graph {

using Attributes = std::vector<std::int64_t>;

/// Numbers that are equal only if two nodes do the same to their inputs, given the same type. An Input, a
/// Literal, a user's routine and most of what differentiation and fusion add have none.
std::optional<Attributes> attributes_of(const Node& node);

}  // namespace troupe::graph
