#pragma once

#include "pipeline/observe/report.h"
#include "pipeline/plan/training.h"

namespace troupe::pipeline {

/// What is known of a training job before its first step.
Report report_of(const Objective& objective, const TrainingPlan& plan);

/// The loss, and what is trained, frozen and tied, for people.
std::string describe_training(const Objective& objective, const TrainingPlan& plan);

}  // namespace troupe::pipeline
