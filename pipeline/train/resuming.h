#pragma once

#include "pipeline/compile/flow/objective.h"
#include "pipeline/train/checkpoint.h"

// Whether a job is the one that wrote a checkpoint.
namespace troupe::pipeline {

/// Reads all of the data.
Checksums checksums_of_data(const Examples& examples);

/// Of only those rows that the job in `state` has trained on.
Checksums checksums_of_used_data(const Examples& examples, const JobState& state);

/// Reads all the weights that training leaves as they are.
Checksums checksums_of_frozen(const Objective& objective);

// Each throws Refusal if `job` differs from the checkpoint's, as far as that records it.
void require_same_settings(const Checkpoint& checkpoint, const JobSettings& job,
                           std::initializer_list<const char*> names);
void require_same_model(const Checkpoint& checkpoint, const JobState& job);

/// Says how the data differs from the checkpoint's, or nothing.
std::string difference_in_data(const Checkpoint& checkpoint, const JobState& job, const Examples& examples);

/// Logs each setting that changes.
void announce_changes(const Checkpoint& checkpoint, const JobState& job);

}  // namespace troupe::pipeline
