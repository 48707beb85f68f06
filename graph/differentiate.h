#pragma once

#include <vector>

#include "graph/graph.h"

namespace troupe::graph {

/// Appends the backward pass of a graph whose only output is a scalar loss, fills Graph::gradients, and
/// prunes. `trainable` is indexed by ParameterIndex. A parameter that the loss does not depend on gets no
/// entry.
///
/// An entry has its parameter's type. Seen through reshapes, the gradient of a product's weight is a MatMul
/// without addend, and that of an embedding a sum-Scatter into broadcast zeros, so both can accumulate in
/// place. Several entries may name one node, and other nodes may read it.
Graph differentiate(Graph graph, const std::vector<bool>& trainable);

}  // namespace troupe::graph
