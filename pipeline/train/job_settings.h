#pragma once

#include "pipeline/train/checkpoint.h"
#include "pipeline/train/training_config.h"

// The settings that a checkpoint records, so that a resumed job need not repeat them. See recall_settings.
namespace troupe::pipeline {

JobSettings settings_of(const TrainingConfig& config);

/// Those of a checkpoint. Format 1 has only a few.
JobSettings settings_of(const JobState& state);

}  // namespace troupe::pipeline
