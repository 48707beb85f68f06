#pragma once

#include "graph/onnx/initializers.h"
#include "graph/onnx/onnx.h"

namespace troupe::graph::importer {

/// Gives each of the exported module's tensors an initializer of its own, and notes in `contents` what the
/// file says of each, and which are one weight. Returns whether every tie is settled.
bool settle_sharing(onnx::ModelProto& model, TensorContents& contents, const LoadOptions& options);

}  // namespace troupe::graph::importer
