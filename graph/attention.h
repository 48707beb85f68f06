#pragma once

#include <optional>

#include "graph/builder.h"

namespace troupe::graph {

struct AttentionOptions {
  double scale = 1;

  /// Broadcasts to [batch, heads, queries, keys]. Numbers are added to the scaled scores, and booleans say
  /// which keys may be seen.
  std::optional<Value> mask;

  /// Makes it causal: query i sees the keys up to i + diagonal.
  std::optional<std::int64_t> diagonal;

  double soft_cap = 0;
  std::optional<kernels::Dropout> dropout;
};

/// softmax(scale * queries * transpose(keys) + mask) * values, all [batch, heads, positions, size]. Keys and
/// values may have fewer heads, each for a group of neighbours. A query that sees no key gives zeros.
Value attention(Value queries, Value keys, Value values, AttentionOptions options);

/// A mask as numbers to add to the scores. Booleans say which keys may be seen.
Value additive_mask(Value mask, ElementType element);

/// What the gradient `dy` of the Attention `y` gives one of its inputs.
Value attention_derivative(Value y, std::size_t position, Value dy);

/// Finishes differentiation, which leaves each AttentionGradient reading the plain result: has that Attention
/// keep its statistics, and the gradient read both.
Graph keep_attention_statistics(Graph graph);

}  // namespace troupe::graph
