#pragma once

#include <deque>

#include "graph/onnx/onnx.h"
#include "pipeline/observe/report.h"
#include "pipeline/train/checkpointer.h"
#include "pipeline/train/data_check.h"
#include "pipeline/train/step_log.h"

namespace troupe::pipeline {

/// A model in training, whoever brings its batches: the plan, the steps under way, the losses so far, and the
/// checkpoints. After a lost device it goes back to the last of those, and takes the steps since then again.
/// One thread uses it.
class TrainingJob : Immovable {
 public:
  /// Hears of a step that has finished.
  using StepListener = std::function<void(std::int64_t step, double loss, double seconds)>;

  /// Measures the devices, and opens any checkpoint to resume from.
  TrainingJob(std::shared_ptr<const graph::Model> model, TrainingConfig config,
              std::shared_ptr<Peers> peers = nullptr, actors::Runtime& runtime = actors::threads());

  const TrainingConfig& config() const { return config_; }
  const Observer& observer() const { return *observer_; }
  std::int64_t steps_done() const { return history_.first_step + std::ssize(history_.losses); }
  std::int64_t steps_started() const { return steps_done() + std::ssize(under_way_); }
  const Report::Training& history() const { return history_; }

  /// Null if the job writes none.
  Checkpointer* checkpointer() { return checkpointer_ ? &*checkpointer_ : nullptr; }

  /// After a step has failed, the weights are worth nothing, and whatever needs them throws its error.
  bool has_failed() const { return failure_ != nullptr; }

  /// Settles the loss and what is trained. It may be called again until a step is taken. With `is_data_set`
  /// the batches will be drawn from `data`, and otherwise it is the first of them.
  void define(const io::StoredTensors& data, bool is_data_set, const io::StoredTensors* evaluation = nullptr);

  /// Plans what has been defined, and loads no device.
  void make_plan();

  /// Loads the devices, unless that has been done.
  StepRunner& start();

  bool is_planned() const { return plan_.has_value(); }
  const TrainingProblem& problem() const { return problem_.value(); }
  const TrainingPlan& plan() const { return runner_ ? runner_->plan() : plan_.value(); }
  Examples examples_of(const io::StoredTensors& data) const;

  /// Throws BadData, naming the row, for a batch that would spoil the weights.
  void check_batch(const Examples& batch, const DataCheck::RowNumber& number = std::identity{},
                   DataCheck::Rows rows = DataCheck::Rows::unseen);

  /// Starts the next step, on a batch of any shape that fits. `step_count` is the whole job's, if it is
  /// known. The batch is kept for a recovery, unless `redraw` can give it again.
  void start_step(Examples batch, std::optional<std::int64_t> step_count,
                  std::function<Examples()> redraw = {});

  /// Those functions may no longer be called.
  void forget_steps() { log_.forget(); }

  /// Returns once a device has ended the passes of the step before the latest, and so waits for the others.
  void await_idle_device() const {
    if (under_way_.size() > 1) under_way_[under_way_.size() - 2].await_idle_device();
  }

  /// Waits until only `left` are under way. Throws Error for a loss that is not finite.
  void finish_steps(std::size_t left, const StepListener& listener = {});

  // These are for when no step is under way.
  Evaluation evaluate(const Examples& examples);
  std::optional<std::filesystem::path> write_checkpoint(const Examples* bad_data = nullptr);
  void keep_if_best(double evaluation_loss);
  void save(const std::filesystem::path& path, const std::vector<std::string>& stages = {});
  void save_adapter(const std::filesystem::path& folder);
  Tensors trained_weights();

  /// Throws the Refusal that saving there would, for what the job has been defined to train.
  void check_saving(const std::filesystem::path& path, const std::filesystem::path& adapter_folder) const;

  void set_groups(std::vector<ParameterGroup> groups);

  void set_devices(std::vector<Device> devices);
  Statistics statistics() const { return runner_ ? runner_->statistics() : Statistics{}; }

  /// With the measurements, if the devices are loaded. `other_seconds` were spent beside the steps.
  Report report(double other_seconds = 0);

 private:
  struct BatchShape {
    TrainingProblem problem;  ///< It holds none of the data.
    DataCheck check;
  };

  std::shared_ptr<const BatchShape> shape_of(const Examples& batch);
  graph::TrainedBytes trained_bytes(graph::ParameterIndex index);
  PendingStep submit(Examples batch, std::int64_t number, const StepSettings& settings);
  void adjust_loss_scale();
  bool recover();
  void replay();

  auto recovering(const auto& work) {
    return retrying(work, [this] { return recover(); });
  }

  std::shared_ptr<const graph::Model> model_;
  TrainingConfig config_;
  std::shared_ptr<Peers> peers_;
  actors::Runtime& runtime_;
  std::shared_ptr<Observer> observer_ = std::make_shared<Observer>(config_.pipeline.observation);
  std::optional<Checkpointer> checkpointer_;

  std::optional<TrainingProblem> problem_;
  ProgramCache<BatchShape> shapes_;
  StateSource initial_state_;
  std::optional<TrainingPlan> plan_;  ///< The first.
  std::optional<StepRunner> runner_;

  std::deque<PendingStep> under_way_;
  StepLog log_;
  std::optional<LossScale> loss_scale_;
  std::optional<PendingStep> last_scaled_;  ///< Until the scale has heard of it.
  Report::Training history_;
  std::chrono::steady_clock::time_point last_finished_;
  std::exception_ptr failure_;
};

}  // namespace troupe::pipeline
