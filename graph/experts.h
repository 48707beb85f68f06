#pragma once

#include "graph/rewrite.h"

// Mixtures of experts, whose weights are read where they lie and only if a token has chosen them.
namespace troupe::graph {

/// Multiplies each row of `left` [m, k] by the one of `matrices` [g, k, n] that its entry of `groups` names,
/// from 0 to g - 1. Transposed matrices that are dequantised along k stay quantised.
Value grouped_matmul(Value left, Value groups, Value matrices);

/// The matrices of such a product, as numbers.
Value matrices_of(Value product);

/// Puts a grouped product in place of a gather of a matrix for each row, and their products.
std::optional<Value> absorb_gathered_matrices(Rewriter& rewriter, Value old);

}  // namespace troupe::graph
