#include "pipeline/train/course.h"

#include <cmath>

#include "base/log.h"
#include "base/text.h"
#include "graph/onnx/identity.h"
#include "memory/devices.h"
#include "pipeline/run/capacities.h"
#include "pipeline/train/job_settings.h"
#include "pipeline/train/result.h"
#include "pipeline/train/resuming.h"

namespace troupe::pipeline {
namespace {

/// 0 if there is no host device.
int host_threads(const std::vector<Device>& devices) {
  const auto host = std::ranges::find(devices, DeviceKind::host, &Device::kind);
  return host != devices.end() ? host->threads : 0;
}

/// So that a bad path costs no work.
void check_result_path(const Recipe& recipe) {
  const auto& [path, fallback] = recipe.result;
  if (!path.empty()) {
    const io::OutputFile can_be_made{path};
  } else if (!fallback.empty() && !recipe.checkpoints) {
    try {
      const io::UnusedPath can_be_made{fallback};
    } catch (const Refusal& refusal) {
      refuse("{}; give --save with another path, or --no-save", refusal.what());
    }
  }
}

}  // namespace

Course::Course(std::shared_ptr<const graph::Model> model, const Data& data, Recipe recipe,
               std::shared_ptr<Peers> peers)
    : model_(std::move(model)),
      recipe_(std::move(recipe)),
      peers_(std::move(peers)),
      loss_(recipe_.loss_for(data.training)),
      examples_(Examples::of(*model_, data.training, recipe_.labels, loss_, recipe_.whole)) {
  model_->check_weights();
  recipe_.check_loss_is_clear(examples_, loss_);
  check_result_path(recipe_);
  if (data.evaluation)
    evaluation_ = Examples::of(*model_, *data.evaluation, recipe_.labels, loss_, recipe_.whole);

  TrainingChoices& choices = recipe_.choices;
  choices.batch_size = recipe_.batch_size_for(examples_.batch);
  state_.data_rows = examples_.batch.rows;
  state_.order = {choices.batch_size, recipe_.shuffle, recipe_.seed};
  state_.optimizer = choices.optimizer.rule.rule == kernels::Update::Rule::adamw ? "adamw" : "sgd";
  if (recipe_.checkpoints) open_checkpoints();
  choices.devices = measure_devices(std::move(choices.devices), model_, peers_.get());

  objective_.emplace(model_, loss_, recipe_.trainable, examples_, choices.batch_size, recipe_.padding,
                     recipe_.observation, choices.precision.value_or(Precision::model));
  state_.precision = objective_->precision();
  if (folder_) record_settings();
  snapshot_.emplace(*objective_, choices.optimizer);
  initial_state_ = resumed_ ? snapshot_->restore(*resumed_, initial_state(model_)) : initial_state(model_);
  if (folder_) identify_job();
  step_count_ = count_steps();
  plan_ = plan_training(*objective_, examples_, evaluation_ ? &*evaluation_ : nullptr, choices);
  state_.micro_batches = static_cast<int>(plan_.step.rows.size());
  state_.threads = host_threads(choices.devices);
  data_check_.emplace(*objective_, examples_, choices.batch_size, false);
  if (evaluation_) check_evaluation_data(*objective_, *evaluation_, choices.batch_size);
  if (resumed_) announce_changes(*resumed_, state_);
}

void Course::open_checkpoints() {
  const CheckpointPolicy& policy = *recipe_.checkpoints;
  folder_.emplace(policy.folder, policy.keep);
  if (!policy.resumes && !folder_->empty()) {
    refuse("{} already holds checkpoints; give --resume to go on from them, or choose another folder",
           quote(policy.folder.string()));
  }
  resumed_ = folder_->latest();
  if (resumed_) adopt(resumed_->state);
}

/// The split, the threads and the precision decide the last bits, so they stay as they were unless the user
/// changes them.
void Course::adopt(const JobState& resumed) {
  checkpointed_step_ = state_.step = resumed.step;
  state_.data_position = resumed.data_position;
  TrainingChoices& choices = recipe_.choices;
  if (!choices.precision) choices.precision = resumed.precision;
  if (choices.micro_batches == 0 && std::holds_alternative<std::string>(choices.schedule))
    choices.micro_batches = resumed.micro_batches;
  if (choices.devices.empty()) {
    choices.devices = memory::resolve_devices({}, true);
    for (Device& device : choices.devices) device = {device.kind, device.ordinal};
  }
  for (Device& device : choices.devices) {
    if (device.kind == DeviceKind::host && device.threads == 0) device.threads = resumed.threads;
  }
}

/// With the defaults filled in, so that naming one later is no change.
void Course::record_settings() {
  Recipe settled = recipe_;
  const graph::Loss& loss = settled.loss.emplace(objective_->loss());
  settled.output = loss.kind == graph::Loss::Kind::model_output ? "" : loss.output;
  settled.shift_labels = loss.shift_labels;
  settled.class_axis = loss.class_axis;
  state_.settings = settings_of(settled);
  if (resumed_) require_same_objective(*resumed_, state_);
}

void Course::identify_job() {
  state_.operators = graph::checksum_of_operators(*model_);
  state_.frozen = checksums_of_frozen(*objective_);
  if (resumed_) require_same_model(*resumed_, state_);
  state_.data = checksums_of_data(examples_);
  if (resumed_) resume_data();
}

void Course::resume_data() {
  const std::string difference = difference_in_data(*resumed_, state_, examples_);
  if (!recipe_.checkpoints->takes_new_data) {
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

/// Epochs are counted in rows, since earlier steps may have had another batch size, or other data.
std::int64_t Course::count_steps() const {
  if (recipe_.steps) return *recipe_.steps;
  const double rows_left =
      recipe_.epochs * static_cast<double>(state_.data_rows) - static_cast<double>(state_.data_position);
  return state_.step +
         std::max(0LL, std::llround(std::ceil(rows_left / static_cast<double>(batch_size()) - 1e-9)));
}

Trainer& Course::start(actors::Runtime& runtime) {
  const Trainer::Premises premises{&*objective_, &examples_, evaluation_ ? &*evaluation_ : nullptr,
                                   recipe_.choices};
  return trainer_.emplace(
      Trainer::Setup{model_, loss_, plan_, initial_state_, recipe_.seed, recipe_.timeout, observer_, premises,
                     recipe_.slowdown_patience, state_.step, peers_, resumed_.has_value()},
      runtime);
}

bool Course::run(const Listener& listener) {
  const bool trains = state_.step < step_count_;
  Ending ending{};
  try {
    ending = take_steps(listener);
  } catch (const BadData&) {
    keep_work_after_error(Ending::bad_data, listener);
    throw;
  } catch (...) {
    keep_work_after_error(Ending::stopped, listener);
    throw;
  }
  keep_work(ending, listener);
  if (ending == Ending::finished && trains) evaluate(listener);
  return ending == Ending::finished;
}

Course::Ending Course::take_steps(const Listener& listener) {
  io::StoredTensors with_rows;
  for (const std::string& name : examples_.batch.inputs) with_rows[name] = examples_.tensors.at(name);
  Batches batches{std::move(with_rows), state_.order};
  batches.seek(state_.data_position);
  last_checkpointed_ = last_finished_ = std::chrono::steady_clock::now();

  for (std::int64_t step = state_.step; step < step_count_; ++step) {
    const std::int64_t epoch = batches.position() / batches.rows();
    under_way_.push_back(
        trainer_->step(next_batch(batches), step, recipe_.learning_rate.at(step, step_count_)));
    // A step is started before the one ahead of it has finished, so the devices never wait for this thread.
    finish_steps(1, listener);
    if (step + 1 == step_count_) break;

    const bool stops = listener.should_stop && listener.should_stop();
    const bool evaluates = evaluation_ && batches.position() / batches.rows() != epoch;
    const bool checkpoints = is_checkpoint_due(step + 1);
    if (!stops && !evaluates && !checkpoints) continue;
    finish_steps(0, listener);
    if (stops) return Ending::stopped;
    if (checkpoints) write_checkpoint(listener);
    if (evaluates) evaluate(listener);
    last_finished_ = std::chrono::steady_clock::now();
  }
  finish_steps(0, listener);
  return Ending::finished;
}

Examples Course::next_batch(Batches& batches) const {
  const std::int64_t position = batches.position();
  Examples batch = examples_;
  batch.batch.rows = batch_size();
  for (const auto& [name, tensor] : batches.next()) {
    (batch.tensors[name] = io::stored(tensor)).origin = examples_.tensors.at(name).origin;
  }
  data_check_->check(batch, 0, batch_size(),
                     [&](std::int64_t row) { return batches.row_at(position + row); });
  return batch;
}

/// Waits until only `left` are under way.
void Course::finish_steps(std::size_t left, const Listener& listener) {
  while (under_way_.size() > left) {
    has_failed_step_ = true;  // Until its loss shows otherwise.
    const auto [loss, finished] = under_way_.front().get();
    if (!std::isfinite(loss)) {
      fail(
          "training has diverged: the loss of step {} is {}; try a lower --lr or --clip-norm, and check the "
          "data{}",
          state_.step, loss, folder_ ? ". The last checkpoint is untouched" : "");
    }
    has_failed_step_ = false;
    under_way_.pop_front();
    const std::chrono::duration<double> seconds = finished - std::exchange(last_finished_, finished);
    const std::int64_t step = state_.step++;
    state_.data_position += batch_size();
    if (listener.stepped) listener.stepped(step, loss, seconds.count());
  }
}

void Course::evaluate(const Listener& listener) {
  if (evaluation_ && listener.evaluated) listener.evaluated(state_.step, trainer_->evaluate(*evaluation_));
}

bool Course::is_checkpoint_due(std::int64_t steps_done) const {
  if (!folder_) return false;
  const CheckpointPolicy& policy = *recipe_.checkpoints;
  const std::chrono::duration<double, std::ratio<60>> since =
      std::chrono::steady_clock::now() - last_checkpointed_;
  return (policy.every > 0 && steps_done % policy.every == 0) || since.count() >= policy.minutes;
}

void Course::write_checkpoint(const Listener& listener, bool met_bad_data) {
  // One more of the same step is worth writing only if it newly allows the data to be mended.
  const bool allowed_mending =
      resumed_ && resumed_->state.step == state_.step && resumed_->state.met_bad_data;
  if (state_.step == checkpointed_step_ && (!met_bad_data || allowed_mending || state_.step == 0)) return;
  JobState state = state_;
  state.met_bad_data = met_bad_data;
  if (met_bad_data) state.data = checksums_of_used_data(examples_, state_);
  const std::filesystem::path path = snapshot_->write(*trainer_, *folder_, state);
  checkpointed_step_ = state_.step;
  last_checkpointed_ = std::chrono::steady_clock::now();
  if (listener.checkpointed) listener.checkpointed(path);
}

/// Each place is tried even if the one before has failed, and then the first error is thrown.
void Course::keep_work(Ending ending, const Listener& listener) {
  std::exception_ptr error;
  bool is_kept = false;
  const auto attempt = [&](const auto& write) {
    try {
      write();
      is_kept = true;
    } catch (const std::exception&) {
      if (!error) error = std::current_exception();
    }
  };
  const auto save = [&](const auto& saving, const std::filesystem::path& wanted) {
    if (wanted.empty()) return;
    attempt([&] {
      const std::filesystem::path path = saving(*objective_, *trainer_, wanted);
      if (listener.saved) listener.saved(path);
    });
  };
  if (folder_) attempt([&] { write_checkpoint(listener, ending == Ending::bad_data); });
  const bool is_finished = ending == Ending::finished;
  if (is_finished) {
    save(save_result, recipe_.result.path);
  } else if (!is_kept && state_.step > 0) {
    save(save_unfinished_result, recipe_.result.path);
  }
  if (!is_kept && (is_finished || state_.step > 0)) save(save_new_result, recipe_.result.fallback);
  if (error) std::rethrow_exception(error);
}

/// It throws nothing, so that the first error is the one reported.
void Course::keep_work_after_error(Ending ending, const Listener& listener) try {
  if (has_failed_step_) return;
  finish_steps(0, {});
  keep_work(ending, listener);
} catch (const std::exception& error) {
  log::warning("while keeping the work so far: {}", error.what());
}

}  // namespace troupe::pipeline
