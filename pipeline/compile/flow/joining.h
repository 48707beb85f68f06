#pragma once

#include <vector>

#include "pipeline/compile/flow/dataflow.h"

// What the passes that join operations share.
namespace troupe::pipeline {

/// By buffer. Being an output of the model counts as being read.
std::vector<int> count_readings(const Dataflow& flow);

/// Whether an input is all of a buffer, in its order.
bool reads_whole(const Dataflow& flow, const Dataflow::Operation& reader, std::size_t position);

/// Removes the marked operations, and leaves their outputs as empty buffers.
Dataflow without_operations(Dataflow flow, const std::vector<bool>& is_removed);

}  // namespace troupe::pipeline
