#pragma once

#include "graph/onnx/onnx_model.h"

// A model's parameters as the exported module had them.
namespace troupe::graph::importer {

struct ModuleWeight {
  ParameterIndex parameter = 0;
  bool is_transposed = false;  ///< Beside the parameter.
};

/// By the names of the module's state dict. It lacks what the exporter has folded beyond a transpose.
std::map<std::string, ModuleWeight> find_module_weights(const OnnxModel& model);

/// Those of them that hold these parameters. Throws Refusal if one has none.
std::map<std::string, ModuleWeight> module_weights_of(const OnnxModel& model,
                                                      const std::vector<bool>& wanted);

/// By parameter, whether it belongs to an adapter or `contents` has anything for it.
std::vector<bool> changed_in(const Model& model, const TrainedContents& contents);

/// It holds the whole matrix from its first reading on.
io::StoredTensor transposed(const io::StoredTensor& matrix);

/// A parameter's trained contents, or else those that it has. They too are held whole once they are read.
io::StoredTensor present_contents(const ModelParameter& parameter, const TrainedBytes& trained);

}  // namespace troupe::graph::importer
