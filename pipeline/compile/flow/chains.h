#pragma once

#include "pipeline/compile/flow/dataflow.h"

namespace troupe::pipeline {

/// Makes an elementwise call part of the one call that reads its result, so that the result is never stored.
/// A Chain rounds as its calls did, so this changes no bit, and probes may keep any of them apart.
Dataflow join_chains(Dataflow flow);

}  // namespace troupe::pipeline
