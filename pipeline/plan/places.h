#pragma once

#include <span>
#include <string>
#include <vector>

#include "graph/model.h"
#include "pipeline/compile/flow/dataflow.h"

// The nodes at which a stage can start.
namespace troupe::pipeline {

/// Where a cut at `node` falls: one inside a fused operation moves to its start, with a warning.
graph::Origin settle_cut(const graph::Model& model, const Dataflow& flow, graph::Origin node);

/// The nodes that the user named or, if none, those that the model's own annotations do; settled, and in
/// order. Throws Refusal for an unknown name, and for more names than `stage_count` stages have cuts.
std::vector<graph::Origin> find_cuts(const graph::Model& model, const Dataflow& flow,
                                     std::span<const std::string> names, int stage_count);

/// The start of each node or fused operation that computes, in order. Where there are thousands and no pins,
/// it keeps one between each two of the heaviest: that across which the fewest bytes go.
std::vector<graph::Origin> places_worth_cutting(const Dataflow& flow, graph::Origin node_count,
                                                bool has_pins);

}  // namespace troupe::pipeline
