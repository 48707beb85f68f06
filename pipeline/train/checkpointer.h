#pragma once

#include "pipeline/train/snapshot.h"

namespace troupe::pipeline {

/// A job's checkpoints: the one that it resumes from, whether that is this job's, and when the next is due.
class Checkpointer : Immovable {
 public:
  /// Locks the folder, and verifies the latest checkpoint. Throws Refusal if there is one, unless it resumes.
  explicit Checkpointer(CheckpointOptions options);

  bool resumes() const { return resumed_.has_value(); }

  /// Where the job stands, which the job keeps up to date.
  JobState& state() { return state_; }

  /// The split and the threads decide the last bits, so they stay as they were unless the user changes them.
  void keep_layout(TrainingChoices& choices) const;

  /// Throws Refusal if the checkpoint is of another loss. It looks only at what the user has asked for.
  void check_loss(const TrainingConfig& config) const;

  /// Notes which job this is, and gives its first state. Throws Refusal if the checkpoint is of another.
  StateSource identify(const TrainingConfig& config, const TrainingProblem& problem, StateSource otherwise);

  /// Likewise for a job that goes through a whole data set.
  void identify_data(const Examples& examples);

  /// Throws Refusal if the best so far was judged by other data.
  void identify_evaluation(const Examples& examples);

  /// Notes the plan, and logs each setting that resuming changes.
  void note_plan(const TrainingPlan& plan);

  /// The state in the latest checkpoint, if that is of this step.
  std::optional<StateSource> state_after(std::int64_t steps_done, StateSource otherwise);

  bool is_due(std::int64_t steps_done) const;

  /// Gives nothing if the latest will do. `bad_data` is the data set if a row of it has stopped the job.
  std::optional<std::filesystem::path> write(StepRunner& runner, const Examples* bad_data);

  /// If the options ask for that, and no evaluation has had a lower loss.
  void keep_if_best(StepRunner& runner, double evaluation_loss);

 private:
  CheckpointOptions options_;
  CheckpointFolder folder_;
  std::optional<CheckpointFolder> best_;
  JobState::Score best_score_;
  std::optional<Checkpoint> resumed_;
  JobState state_;
  std::optional<Snapshot> snapshot_;
  std::int64_t written_step_ = 0;
  std::chrono::steady_clock::time_point written_at_ = std::chrono::steady_clock::now();
};

}  // namespace troupe::pipeline
