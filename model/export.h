#pragma once

#include "graph/onnx/onnx.h"
#include "model/composed_model.h"

namespace troupe::modeling {

/// See Model::save. `shapes` suit the model as far as they go, and `trained` may be empty.
void save_model(const graph::Model& model, const std::filesystem::path& path,
                const std::vector<std::string>& stage_names, const Shapes& shapes,
                const graph::TrainedContents& trained);

/// For a model with one ONNX stage that has adapters.
void save_adapter(const graph::Model& model, const std::filesystem::path& folder,
                  const graph::TrainedContents& trained);

/// Throws what saving weights or an adapter would, once training has `changed` these parameters. Either path
/// may be empty.
void check_saving(const graph::Model& model, const std::filesystem::path& path,
                  const std::filesystem::path& adapter_folder, const std::vector<bool>& changed);

}  // namespace troupe::modeling
