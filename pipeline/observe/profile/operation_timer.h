#pragma once

#include <functional>

#include "graph/model.h"
#include "pipeline/compile/flow/dataflow.h"

namespace troupe::pipeline {

using InputSource = std::function<Tensor(const std::string& name)>;

/// The seconds that each operation takes on a device, with the real weights and inputs.
///
/// The device holds one run of operations at a time, and values wait on the host in between, so the model
/// may be of any size. Throws Refusal if a single operation does not fit.
std::vector<double> time_operations(const Dataflow& flow, const graph::Model& model,
                                    const InputSource& inputs, const Device& device);

}  // namespace troupe::pipeline
