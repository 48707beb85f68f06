#pragma once

#include "graph/rewrite.h"

// Rewriter rules that serve the forward pass and the backward pass alike.
namespace troupe::graph {

/// Drops work that changes nothing: arithmetic with a neutral number, a cast there and back, a negated
/// condition, and views that undo each other or force a needless copy.
std::optional<Value> simplify(Rewriter& rewriter, Value old);

/// The MatMul without an addend that `x` is a reshape of, if nothing else reads it.
std::optional<Value> sole_product(const Rewriter& rewriter, Value x);

/// Turns a sum with a product that nothing else reads into a product with an addend.
std::optional<Value> absorb_addend(Rewriter& rewriter, Value old);

}  // namespace troupe::graph
