#pragma once

#include "graph/model.h"
#include "pipeline/runtime/stage/recording.h"

namespace troupe::pipeline {

/// Chrome trace events, for Perfetto. Those of nodes have the fields of ONNX Runtime's profiles.
std::string to_trace(const graph::Model& model, const Recording& recording);

}  // namespace troupe::pipeline
