#include "pipeline/train/result.h"

#include "graph/onnx/onnx.h"
#include "io/file.h"
#include "pipeline/train/snapshot.h"

namespace troupe::pipeline {

std::filesystem::path save_result(const Objective& objective, Trainer& trainer,
                                  const std::filesystem::path& path) {
  graph::save_onnx(objective.model(), path, [&](graph::ParameterIndex index) -> graph::TrainedBytes {
    if (!objective.changed()[index]) return nullptr;
    return
        [&, index](const memory::ByteSink& sink) { read_trained(trainer, objective.model(), index, sink); };
  });
  return path;
}

std::filesystem::path save_new_result(const Objective& objective, Trainer& trainer,
                                      const std::filesystem::path& path) {
  const io::UnusedPath unused{path};
  return save_result(objective, trainer, unused.path());
}

std::filesystem::path save_unfinished_result(const Objective& objective, Trainer& trainer,
                                             const std::filesystem::path& path) {
  std::error_code ignored;
  if (!std::filesystem::exists(io::entry_written_by(path), ignored))
    return save_result(objective, trainer, path);
  return save_new_result(
      objective, trainer,
      path.parent_path() / (path.stem().string() + ".stopped" + path.extension().string()));
}

}  // namespace troupe::pipeline
