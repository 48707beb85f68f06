#pragma once

#include <memory>

#include "graph/model.h"
#include "pipeline/compile/flow/cost.h"

namespace troupe::pipeline {

/// Passes a small and a large message back and forth between two devices, as a pipeline would.
LinkSpeed time_link(const std::shared_ptr<const graph::Model>& model, const Device& one, const Device& other);

}  // namespace troupe::pipeline
