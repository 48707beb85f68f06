#pragma once

#include <cudnn_frontend.h>

#include <vector>

#include "kernels/cuda/library_calls/library_call.h"

// cuDNN's front end is a very long header, so only this folder's sources include it.
namespace troupe::kernels::cuda {

namespace frontend = cudnn_frontend;

/// Writes a library call's core into an empty graph. Gives the place of each tensor, whose id is its index
/// plus 1.
std::vector<Place> describe_core(const Call& core, frontend::graph::Graph& graph);

}  // namespace troupe::kernels::cuda
