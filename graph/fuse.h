#pragma once

#include "graph/fuse_attention.h"

namespace troupe::graph {

/// Turns a lowered graph into a pruned one that computes the same in fewer passes. It drops the waste that
/// exporters leave, and puts one primitive in place of a decomposed softmax, normalisation, GELU, attention,
/// cross-entropy or biased product. A value that something else reads is never fused away. Call it before
/// adding a loss.
Graph fuse(Graph graph, Masks masks = Masks::any);

}  // namespace troupe::graph
