#pragma once

#include "graph/graph.h"

namespace troupe::graph {

enum class Masks : std::uint8_t {
  any,
  proved_later,  ///< The caller will prove them causal. So they are left as values, and hide no row whole.
};

/// Puts an Attention in place of each product, softmax and product, with the scales, masks and repeated heads
/// around them. Softmaxes must have been recognised, and masks must not yet be addends.
Graph fuse_attention(Graph graph, Masks masks);

}  // namespace troupe::graph
