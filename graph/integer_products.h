#pragma once

#include "graph/graph.h"

namespace troupe::graph {

/// Has products and convolutions whose sides are both quantised multiply their codes, and scale the exact
/// sums.
Graph multiply_integers(Graph graph);

}  // namespace troupe::graph
