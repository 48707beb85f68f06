#pragma once

#include <map>
#include <optional>
#include <span>

#include "kernels/host/packing.h"
#include "pipeline/compile/layout/program.h"

// On a host device, a weight that only products read is held in the order in which they read it. It takes the
// same bytes, so no plan knows of this, and it is put back in order before anything else sees it.
namespace troupe::pipeline {

/// Absent for the plain order.
using Packing = std::optional<kernels::host::Packing>;

using Packings = std::map<StateKey, Packing>;

/// For each of the stage's tensors that the programs use: the order that all of its uses can take.
Packings choose_packings(std::span<const SharedProgram> programs, int stage);

/// Takes a tensor from its `present` order to another. Returns whether they differed.
bool repack(std::byte* tensor, Packing& present, const Packing& wanted);

}  // namespace troupe::pipeline
