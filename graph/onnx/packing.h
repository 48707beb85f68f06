#pragma once

#include "graph/builder.h"
#include "graph/onnx/onnx_model.h"

// Floating-point matrices that are quantised as they are read from their file, a few rows at a time.
namespace troupe::graph::importer {

/// Gives the products' weights and the largest table a packed form, which stands in for those that are
/// frozen.
void add_packed_forms(OnnxModel& model, Quantization quantization);

/// The matrix of type `type` that a form stands for.
Value unpacked(const PackedForm& form, const TensorType& type, Value codes, Value scales);

}  // namespace troupe::graph::importer
