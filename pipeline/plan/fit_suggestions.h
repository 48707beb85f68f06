#pragma once

#include "pipeline/plan/serving.h"
#include "pipeline/plan/training.h"

// What would make a job fit. Each suggestion is found by planning with that one change, and reads as a
// phrase: "with 2 more devices like device 0".
namespace troupe::pipeline {

std::vector<std::string> training_suggestions(const Objective& objective, const Examples& examples,
                                              const TrainingChoices& choices, const Fit& closest);

std::vector<std::string> serving_suggestions(const std::shared_ptr<const graph::Model>& model,
                                             const PipelineOptions& options, const io::StoredTensors& example,
                                             const PlannerHints& hints, const Fit& closest);

}  // namespace troupe::pipeline
