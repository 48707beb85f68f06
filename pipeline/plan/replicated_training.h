#pragma once

#include "pipeline/plan/training.h"

// Training on several replicas. Each gets a share of the micro-batches by its speed, and cuts of its own.
namespace troupe::pipeline {

/// For plan_training.
TrainingPlan plan_replicas(const Objective& objective, const Examples& examples, const Examples* evaluation,
                           const TrainingChoices& choices);

/// Quicker, since it only estimates what the replicas exchange. It gives the closest plan if none fits.
Fit estimate_replicas(const Objective& objective, const Examples& examples, const TrainingChoices& choices);

}  // namespace troupe::pipeline
