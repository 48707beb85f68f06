#pragma once

#include "graph/graph.h"

namespace troupe::graph {

/// Puts an Attention in place of each product, softmax and product, with the scales, masks and repeated heads
/// around them. Softmaxes must have been recognised, and masks must not yet be addends.
Graph fuse_attention(Graph graph);

}  // namespace troupe::graph
