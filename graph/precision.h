#pragma once

#include <vector>

#include "graph/graph.h"
#include "troupe/precision.h"

// Mixed precision, by the rules of PyTorch's autocast. A fused graph goes through `autocast`, is perhaps
// differentiated, and then goes through `absorb_rounding`.
namespace troupe::graph {

/// What a model trains in when `asked` is asked for.
Precision training_precision(const Graph& graph, Precision asked);

/// By node, whether no precision may round it: it leads to an angle, or it is arithmetic on whole numbers.
std::vector<bool> find_sensitive_nodes(const Graph& graph);

/// Gives each value the type that `precision` computes it in. All weights become float32, and what needs one
/// in 16 bits casts it. `trained` is by ParameterIndex, and empty in inference, where the outputs get their
/// own types back.
Graph autocast(Graph graph, Precision precision, const std::vector<bool>& trained = {});

/// Takes those casts out again. A weight is held in 16 bits, and the product that is its gradient gives
/// float32, so that it can accumulate in place. A float32 product reads widened factors as they are stored.
Graph absorb_rounding(Graph graph, Precision precision);

/// All that a fused graph goes through for inference. Only the model's own precision lets a product round
/// its factor to int8.
Graph complete_for_inference(Graph fused, Precision precision);

}  // namespace troupe::graph
