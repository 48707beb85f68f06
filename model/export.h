#pragma once

#include "graph/onnx/onnx.h"
#include "model/composed_model.h"

namespace troupe::modeling {

/// See Model::save. `shapes` suit the model as far as they go, and `trained` may be empty.
void save_model(const graph::Model& model, const std::filesystem::path& path,
                const std::vector<std::string>& stage_names, const Shapes& shapes,
                const graph::TrainedContents& trained);

}  // namespace troupe::modeling
