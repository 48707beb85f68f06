#pragma once

#include <onnx/onnx_pb.h>

namespace troupe::graph::importer {

/// Does to a message what PyTorch's eval() does to a module. Its tensors stay as they are, and in order.
void set_inference_mode(onnx::ModelProto& model);

}  // namespace troupe::graph::importer
