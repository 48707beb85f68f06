#pragma once

#include <deque>

#include "pipeline/train/data_check.h"
#include "pipeline/train/recipe.h"
#include "pipeline/train/snapshot.h"

namespace troupe::pipeline {

/// A whole training job: its batches, learning rates, evaluations, checkpoints and result.
class Course : Immovable {
 public:
  struct Data {
    io::StoredTensors training;
    std::optional<io::StoredTensors> evaluation;
  };

  /// Each is called on the thread that runs the course, if it is set.
  struct Listener {
    std::function<void(std::int64_t step, double loss, double seconds)> stepped;
    std::function<void(std::int64_t steps_done, double loss)> evaluated;
    std::function<void(const std::filesystem::path&)> checkpointed;
    std::function<void(const std::filesystem::path&)> saved;
    std::function<bool()> should_stop;
  };

  /// Plans, and reads any checkpoint to resume from. It loads no device. Throws Refusal for what cannot be
  /// done.
  Course(std::shared_ptr<const graph::Model> model, const Data& data, Recipe recipe,
         std::shared_ptr<Peers> peers = nullptr);

  const Objective& objective() const { return *objective_; }
  const TrainingPlan& plan() const { return trainer_ ? trainer_->plan() : plan_; }
  const Examples& examples() const { return examples_; }
  std::int64_t batch_size() const { return state_.order.batch_size; }
  std::int64_t steps_done() const { return state_.step; }
  std::int64_t step_count() const { return step_count_; }

  const Observer& observer() const { return *observer_; }

  /// Loads the devices.
  Trainer& start(actors::Runtime& runtime = actors::threads());

  /// Runs the remaining steps, and returns false if the listener stopped it early. However it ends, it first
  /// keeps what it has learnt, unless a step itself has failed. Bad data throws Refusal, and a loss that is
  /// not finite throws Error.
  bool run(const Listener& listener);

 private:
  enum class Ending : std::uint8_t { finished, stopped, bad_data };

  void open_checkpoints();
  void adopt(const JobState& resumed);
  void record_settings();
  void identify_job();
  void resume_data();
  std::int64_t count_steps() const;

  Ending take_steps(const Listener& listener);
  Examples next_batch(Batches& batches) const;
  void finish_steps(std::size_t left, const Listener& listener);
  void evaluate(const Listener& listener);

  bool is_checkpoint_due(std::int64_t steps_done) const;
  void write_checkpoint(const Listener& listener, bool met_bad_data = false);
  void keep_work(Ending ending, const Listener& listener);
  void keep_work_after_error(Ending ending, const Listener& listener);

  std::shared_ptr<const graph::Model> model_;
  Recipe recipe_;
  std::shared_ptr<Peers> peers_;
  std::shared_ptr<Observer> observer_ = std::make_shared<Observer>(recipe_.observation);
  graph::Loss loss_;
  Examples examples_;
  std::optional<Examples> evaluation_;
  JobState state_;
  std::int64_t step_count_ = 0;
  std::optional<CheckpointFolder> folder_;
  std::optional<Checkpoint> resumed_;
  std::optional<Objective> objective_;
  std::optional<Snapshot> snapshot_;
  TrainingPlan plan_;  ///< The first.
  StateSource initial_state_;
  std::optional<Trainer> trainer_;
  std::optional<DataCheck> data_check_;

  std::deque<std::future<StepResult>> under_way_;
  bool has_failed_step_ = false;  ///< Then the weights are worth nothing.
  std::chrono::steady_clock::time_point last_finished_;
  std::int64_t checkpointed_step_ = 0;
  std::chrono::steady_clock::time_point last_checkpointed_;
};

}  // namespace troupe::pipeline
