#pragma once

#include "cli/commands.h"
#include "pipeline/ranks/company.h"

namespace troupe::cli {

/// Calls `command` if this process is alone, with no company, or if a launcher has made it rank 0. The other
/// ranks follow, and leave all reporting to it. `typed` has the flags as they were given, and `training` is
/// null for inference, and gains what a checkpoint keeps.
Status launch(pipeline::Terms typed, PipelineFlags flags, TrainingFlags* training,
              const std::function<Status(const PipelineFlags&, pipeline::Company*)>& command);

/// Throws Refusal unless all ranks have this model. Gives null if there is no company.
std::shared_ptr<pipeline::Peers> peers_for(const graph::Model& model, const PipelineFlags& flags,
                                           pipeline::Company* company);

}  // namespace troupe::cli
