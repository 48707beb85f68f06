#pragma once

#include "pipeline/compile/layout/update.h"
#include "troupe/training_options.h"

// From what the user says of the optimizer to what a plan fixes, and what each step is given.
namespace troupe::pipeline {

/// Without the parameters' groups. Throws Refusal for a number that is out of range, or is another rule's.
Optimizer optimizer_of(const TrainingOptions& training, Precision precision);

/// As its flag has it: "adamw".
std::string name_of(kernels::Update::Rule rule);

/// For `step`, counted from 0, in the order of graph::find_groups. Throws Refusal for a learning rate that is
/// negative or not finite.
std::vector<kernels::Update::Group> group_settings(const TrainingOptions& training,
                                                   kernels::Update::Rule rule, std::int64_t step,
                                                   std::optional<std::int64_t> step_count);

double weight_decay_of(const TrainingOptions& training, kernels::Update::Rule rule);

}  // namespace troupe::pipeline
