#include "pipeline/train/checkpointer.h"

#include "base/log.h"
#include "base/text.h"
#include "graph/onnx/identity.h"
#include "memory/devices.h"
#include "model/composed_model.h"
#include "pipeline/train/job_settings.h"
#include "pipeline/train/optimizer_settings.h"
#include "pipeline/train/resuming.h"

namespace troupe::pipeline {
namespace {

/// 0 if there is no host device.
int host_threads(const std::vector<Device>& devices) {
  const auto host = std::ranges::find(devices, DeviceKind::host, &Device::kind);
  return host != devices.end() ? host->threads : 0;
}

/// With the defaults filled in, so that naming one later is no change.
JobSettings settled_settings(TrainingConfig config, const TrainingProblem& problem) {
  using Kind = graph::Loss::Kind;
  using Asked = TrainingOptions::Loss;
  const graph::Loss& loss = problem.objective.loss();
  TrainingOptions& training = config.training;
  training.loss = loss.kind == Kind::model_output           ? Asked::output
                  : loss.kind == Kind::cross_entropy        ? Asked::cross_entropy
                  : loss.kind == Kind::binary_cross_entropy ? Asked::binary_cross_entropy
                                                            : Asked::mean_squared_error;
  training.output = loss.output;
  training.class_axis = loss.class_axis;
  training.weight_decay = weight_decay_of(training, problem.choices.optimizer.rule);
  training.batch_size = problem.choices.batch_size;
  return settings_of(config);
}

}  // namespace

Checkpointer::Checkpointer(CheckpointOptions options)
    : options_(std::move(options)), folder_(options_.folder, options_.keep) {
  if (options_.keep_best) best_.emplace(options_.folder / "best", 1);
  if (!options_.resume && (!folder_.empty() || (best_ && !best_->empty()))) {
    refuse("{} already holds checkpoints; give --resume to go on from them, or choose another folder",
           quote(options_.folder.string()));
  }
  resumed_ = folder_.latest();
  if (resumed_) state_ = resumed_->state;
  state_.score.reset();
  written_step_ = state_.step;
  if (const std::optional<JobState> best = latest_state_in(options_.folder / "best"))
    best_score_ = best->score.value_or(best_score_);
}

void Checkpointer::identify_evaluation(const Examples& examples) {
  if (!best_) return;
  Checksums data = checksums_of_data(examples);
  if (!best_score_.data.empty() && best_score_.data != data) {
    refuse("the best so far, in {}, was judged by other --eval-data; move it away, or give that data",
           quote((options_.folder / "best").string()));
  }
  best_score_.data = std::move(data);
}

void Checkpointer::keep_if_best(StepRunner& runner, double evaluation_loss) {
  if (!best_ || !(evaluation_loss < best_score_.loss)) return;
  JobState state = state_;
  state.score = {evaluation_loss, best_score_.data};
  log::info("the best so far is {}", quote(snapshot_->write(runner, *best_, state).string()));
  best_score_.loss = evaluation_loss;
}

void Checkpointer::keep_layout(TrainingChoices& choices) const {
  if (!resumed_) return;
  if (choices.micro_batches == 0 && std::holds_alternative<std::string>(choices.schedule))
    choices.micro_batches = resumed_->state.micro_batches;
  if (choices.devices.empty()) {
    choices.devices = memory::resolve_devices({}, true);
    for (Device& device : choices.devices) device = {device.kind, device.ordinal};
  }
  for (Device& device : choices.devices) {
    if (device.kind == DeviceKind::host && device.threads == 0) device.threads = resumed_->state.threads;
  }
}

void Checkpointer::check_loss(const TrainingConfig& config) const {
  if (resumed_ && config.training.loss != TrainingOptions::Loss::by_labels)
    require_same_settings(*resumed_, settings_of(config), {"loss"});
}

StateSource Checkpointer::identify(const TrainingConfig& config, const TrainingProblem& problem,
                                   StateSource otherwise) {
  const Objective& objective = problem.objective;
  state_.order = {problem.choices.batch_size, config.training.shuffle, config.training.seed};
  state_.optimizer = name_of(problem.choices.optimizer.rule);
  state_.precision = objective.precision();
  state_.settings = settled_settings(config, problem);
  if (resumed_)
    require_same_settings(*resumed_, state_.settings,
                          {"optimizer", "loss", "outputs", "shift-labels", "class-axis", "lora-rank",
                           "lora-alpha", "quantize"});
  snapshot_.emplace(objective, problem.choices.optimizer);
  StateSource source = resumed_ ? snapshot_->restore(*resumed_, std::move(otherwise)) : std::move(otherwise);
  state_.operators = 0;
  for (const graph::Model* file : modeling::files_in(objective.model()))
    state_.operators += graph::checksum_of_operators(*file);
  state_.frozen = checksums_of_frozen(objective);
  if (resumed_) require_same_model(*resumed_, state_);
  return source;
}

void Checkpointer::identify_data(const Examples& examples) {
  state_.data_rows = examples.batch.rows;
  state_.data = checksums_of_data(examples);
  state_.met_bad_data = false;
  if (!resumed_) return;
  const std::string difference = difference_in_data(*resumed_, state_, examples);
  if (!options_.new_data) {
    if (difference.empty()) return;
    refuse(
        "the checkpoint {} was trained on other data: {}; give --new-data to go on with this data on purpose",
        quote(resumed_->path.string()), difference);
  }
  // The same command, run again on what was new data then, goes on where it was.
  if (difference.empty() && resumed_->state.knows_its_job()) return;
  log::warning("resuming with new data, from its start");
  state_.data_position = 0;
}

void Checkpointer::note_plan(const TrainingPlan& plan) {
  state_.micro_batches = static_cast<int>(plan.step.rows.size());
  state_.threads = host_threads(plan.fit.plan.devices);
  written_at_ = std::chrono::steady_clock::now();
  if (resumed_) announce_changes(*resumed_, state_);
}

std::optional<StateSource> Checkpointer::state_after(std::int64_t steps_done, StateSource otherwise) {
  const std::optional<Checkpoint> latest = folder_.latest();
  if (!latest || latest->state.step != steps_done) return std::nullopt;
  return snapshot_->restore(*latest, std::move(otherwise));
}

bool Checkpointer::is_due(std::int64_t steps_done) const {
  const std::chrono::duration<double, std::ratio<60>> since = std::chrono::steady_clock::now() - written_at_;
  return (options_.every > 0 && steps_done % options_.every == 0) || since.count() >= options_.minutes;
}

std::optional<std::filesystem::path> Checkpointer::write(StepRunner& runner, const Examples* bad_data) {
  // One more of the same step is worth writing only if it newly allows the data to be mended.
  const bool allowed_mending =
      resumed_ && resumed_->state.step == state_.step && resumed_->state.met_bad_data;
  if (state_.step == written_step_ && (bad_data == nullptr || allowed_mending || state_.step == 0))
    return std::nullopt;
  JobState state = state_;
  if (bad_data != nullptr) {
    state.met_bad_data = true;
    state.data = checksums_of_used_data(*bad_data, state_);
  }
  std::filesystem::path path = snapshot_->write(runner, folder_, state);
  written_step_ = state_.step;
  written_at_ = std::chrono::steady_clock::now();
  return path;
}

}  // namespace troupe::pipeline
