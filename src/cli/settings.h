#pragma once

#include "cli/flags.h"
#include "pipeline/train/job_files.h"
#include "pipeline/train/recipe.h"
#include "troupe/pipeline_options.h"

// From flags to what the library takes. Each throws Refusal, naming the flag.
namespace troupe::cli {

/// Empty if the user left the devices and threads to troupe.
std::vector<Device> devices_of(const DeviceFlags& flags);

/// Splits NAME=VALUE at its last '='.
std::pair<std::string, std::string> split_assignment(const std::string& flag, const std::string& text);

/// Reads each NAME=8x128.
Shapes shapes_of(const std::string& flag, const std::vector<std::string>& texts);

/// `training` is null for inference.
std::shared_ptr<const graph::Model> load_model(const PipelineFlags& flags, const TrainingFlags* training);

PipelineOptions options_of(const PipelineFlags& flags);
pipeline::Recipe recipe_of(const PipelineFlags& flags, const TrainingFlags& training);

/// The files that the flags name, but for `--output`, `--save` and `--checkpoint`. `training` may be null.
pipeline::JobFiles files_of(const PipelineFlags& flags, const TrainingFlags* training);

}  // namespace troupe::cli
