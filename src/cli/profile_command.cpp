#include <fmt/core.h>

#include "cli/commands.h"
#include "cli/data.h"
#include "cli/imagined_job.h"
#include "cli/settings.h"
#include "graph/onnx/onnx.h"
#include "io/file.h"
#include "memory/devices.h"
#include "pipeline/profile/node_statistics.h"
#include "pipeline/profile/profiler.h"
#include "pipeline/report/profile_file.h"

namespace troupe::cli {
namespace {

pipeline::Measurements measure_inference(const std::shared_ptr<const graph::Model>& model,
                                         const io::StoredTensors& data, const PipelineFlags& flags) {
  PipelineOptions options = options_of(flags);
  options.devices = memory::resolve_devices(std::move(options.devices), true);
  return pipeline::profile_inference(model, pipeline::suit_to_model(*model, data), options);
}

pipeline::Measurements measure_training(const std::shared_ptr<const graph::Model>& model,
                                        const io::StoredTensors& data, const PipelineFlags& flags,
                                        const TrainingFlags& training) {
  ImaginedJob job{model, data, recipe_of(flags, training), false};
  job.choices.devices = memory::resolve_devices(std::move(job.choices.devices), true);
  return pipeline::profile_training(model, job.objective, job.examples, job.choices);
}

}  // namespace

void run_profiling(const PipelineFlags& flags, const std::optional<TrainingFlags>& training) {
  files_of(flags, training ? &*training : nullptr).check();
  const auto model = load_model(flags, training ? &*training : nullptr);
  const Data data{*model, flags.data, flags, training ? training->labels : ""};
  std::optional<io::OutputFile> profile_file;
  std::optional<io::OutputFile> statistics_file;
  if (!flags.planning.save_profile.empty()) profile_file.emplace(flags.planning.save_profile);
  if (!flags.planning.save_node_statistics.empty())
    statistics_file.emplace(flags.planning.save_node_statistics);

  pipeline::Measurements measured;
  data.explaining([&] {
    measured = training ? measure_training(model, data.tensors(), flags, *training)
                        : measure_inference(model, data.tensors(), flags);
  });
  if (!flags.quiet) fmt::print("{}", profile_table(measured.profile, *model));
  if (profile_file) {
    profile_file->write(0, to_json(measured.profile, *model));
    profile_file->commit();
  }
  if (statistics_file) {
    statistics_file->write(
        0, pipeline::node_statistics_csv(measured.batch_sizes, graph::node_statistics_keys(*model)));
    statistics_file->commit();
  }
}

}  // namespace troupe::cli
