#pragma once

#include "pipeline/compile/flow/dataflow.h"

namespace troupe::pipeline {

/// In inference, makes the activation that follows a product or a convolution, and a convolution's residual
/// sum, its epilogue. The work moves to the earlier model node, so cuts stay free and no weight moves. On
/// host devices this changes no bit, so probes may keep any of them apart.
Dataflow join_epilogues(Dataflow flow);

/// Makes an elementwise call part of the one call that reads its result, so that the result is never stored.
/// A Chain rounds as its calls did, so this changes no bit, and probes may keep any of them apart. A square
/// likewise joins the Reduce that reads it, which changes no bit on host devices.
Dataflow join_chains(Dataflow flow);

}  // namespace troupe::pipeline
