#pragma once

#include "graph/onnx/call.h"
#include "graph/onnx/onnx_model.h"

namespace onnx {
class TensorProto;
}

// Low-rank adapters are parameters that the file does not have, and a branch beside some of its products.
namespace troupe::graph::importer {

/// New ones, or those of the options' folder.
void add_adapters(OnnxModel& model, const LoadOptions& options);

/// The result of a product's `call`, with the branch.
Value with_branch(Value result, const Call& call, Value down, Value up, double alpha, double dropout);

/// It gives each weight with its adapter in it, where that can be done, and nothing for those adapters.
TrainedContents with_adapters_merged(const OnnxModel& model, TrainedContents contents);

/// Writes the other adapters into a copy of the model's message, as nodes. Gives the new initializers.
std::vector<std::pair<onnx::TensorProto*, io::StoredTensor>> write_branches(const OnnxModel& model,
                                                                            const TrainedContents& contents,
                                                                            onnx::ModelProto& message);

}  // namespace troupe::graph::importer
