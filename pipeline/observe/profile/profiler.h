#pragma once

#include "pipeline/plan/profile.h"
#include "pipeline/plan/training.h"
#include "troupe/pipeline_options.h"

// Measures a model's nodes at the sizes of micro-batch that the planner may choose, and the links between
// neighbouring devices. The devices have been resolved. Nothing is trained, and no file changes.
namespace troupe::pipeline {

struct Measurements {
  Profile profile;
  std::vector<NodeSizes> batch_sizes;  ///< By node, for a whole batch as one.
};

Measurements profile_inference(const std::shared_ptr<const graph::Model>& model,
                               const io::StoredTensors& inputs, const PipelineOptions& options);

/// It takes its batch from the start of the examples.
Measurements profile_training(const std::shared_ptr<const graph::Model>& model, const Objective& objective,
                              const Examples& examples, const TrainingChoices& choices);

}  // namespace troupe::pipeline
