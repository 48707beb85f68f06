#pragma once

#include "graph/model.h"
#include "pipeline/compile/layout/global_order.h"

namespace troupe::pipeline {

/// Every tensor's offset, size and lifetime, as Chrome trace events in the manner of ONNX Runtime's memory
/// profile. docs/planning.md describes them.
std::string memory_profile(const graph::Model& model, const Plan& plan, const std::set<StateTensor>& state,
                           const GlobalOrder& global_order);

}  // namespace troupe::pipeline
