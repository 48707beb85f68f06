#include "pipeline/train/training_loop.h"

#include <atomic>
#include <cmath>

#include "base/log.h"
#include "memory/host_resources.h"

namespace troupe::pipeline {
namespace {

namespace fs = std::filesystem;

/// So that a bad path costs no work.
void check_result_path(const FitOptions& options, bool has_checkpoints) {
  if (!options.save.empty()) {
    const io::OutputFile can_be_made{options.save};
  } else if (!options.fallback_save.empty() && !has_checkpoints && options.save_adapter.empty()) {
    try {
      const io::UnusedPath can_be_made{options.fallback_save};
    } catch (const Refusal& refusal) {
      refuse("{}; give --save with another path, or --no-save", refusal.what());
    }
  }
}

int spare_cores(const Plan& plan) {
  int spare = memory::usable_cores();
  for (const Device& device : plan.devices) spare -= device.kind == DeviceKind::host ? device.threads : 0;
  return std::max(spare, 1);
}

using Save = std::function<void(const fs::path&)>;

/// Replaces nothing: "a.onnx" is followed by "a-2.onnx".
fs::path save_as_new(const Save& save, const fs::path& path) {
  const io::UnusedPath unused{path};
  save(unused.path());
  return unused.path();
}

/// A job that has not finished leaves anything at `path`, and makes "a.stopped.onnx" of "a.onnx".
fs::path save_result(const Save& save, const fs::path& path, bool is_finished) {
  std::error_code ignored;
  if (!is_finished && (fs::is_directory(path, ignored) || fs::exists(io::entry_written_by(path), ignored))) {
    const fs::path named = path.has_filename() ? path : path.parent_path();
    return save_as_new(
        save, named.parent_path() / (named.stem().string() + ".stopped" + named.extension().string()));
  }
  save(path);
  return path;
}

}  // namespace

TrainingLoop::TrainingLoop(TrainingJob& job, const io::StoredTensors& data,
                           const io::StoredTensors* evaluation, FitOptions options)
    : job_(job), options_(std::move(options)) {
  const TrainingConfig& config = job.config();
  check_result_path(options_, job.checkpointer() != nullptr);
  job.define(data, true, evaluation);
  job.check_saving(options_.save, options_.save_adapter);
  if (config.training.checkpoints.keep_best && evaluation == nullptr && !config.training.checkpoints.resume)
    refuse("--keep-best needs --eval-data to judge by");
  const TrainingProblem& problem = job.problem();
  config.check_loss_is_clear(examples(), problem.objective.loss());
  if (!config.training.trim.empty()) trimmer_.emplace(problem.objective, examples(), config.training.trim);
  if (Checkpointer* checkpointer = job.checkpointer()) {
    checkpointer->identify_data(examples());
    if (problem.evaluation) checkpointer->identify_evaluation(*problem.evaluation);
    data_position_ = checkpointer->state().data_position;
  }
  step_count_ = count_steps();
  job.make_plan();
  if (problem.evaluation) check_evaluation_data(problem.objective, *problem.evaluation, batch_size());
}

/// Epochs are counted in rows, since earlier steps may have had another batch size, or other data.
std::int64_t TrainingLoop::count_steps() const {
  const TrainingOptions& training = job_.config().training;
  if (training.steps) return *training.steps;
  const double rows_left =
      training.epochs * static_cast<double>(examples().batch.rows) - static_cast<double>(data_position_);
  return job_.steps_done() +
         std::max(0LL, std::llround(std::ceil(rows_left / static_cast<double>(batch_size()) - 1e-9)));
}

bool TrainingLoop::run() {
  job_.start();
  const bool trains = job_.steps_done() < step_count_;
  Ending ending{};
  try {
    ending = take_steps();
  } catch (const BadData&) {
    keep_work_after_error(Ending::bad_data);
    throw;
  } catch (...) {
    keep_work_after_error(Ending::stopped);
    throw;
  }
  keep_work(ending);
  if (ending == Ending::finished && trains) evaluate();
  return ending == Ending::finished;
}

TrainingLoop::Ending TrainingLoop::take_steps() {
  const TrainingOptions& training = job_.config().training;
  io::StoredTensors with_rows;
  for (const std::string& name : examples().batch.inputs) with_rows[name] = examples().tensors.at(name);
  const std::int64_t rows =
      batches_.emplace(std::move(with_rows), BatchOrder{batch_size(), training.shuffle, training.seed})
          .rows();

  std::future<Examples> next;
  for (std::int64_t position = data_position_; job_.steps_started() < step_count_; position += batch_size()) {
    job_.start_step(next.valid() ? next.get() : batch_at(position), step_count_,
                    [this, position] { return batch_at(position); });
    if (job_.steps_started() < step_count_) next = read_ahead(position + batch_size());
    // A step is started before the one ahead of it has finished, so the devices never wait for this thread.
    finish_steps(1);
    if (job_.steps_started() == step_count_) break;

    const bool stops = options_.should_stop && options_.should_stop();
    const bool evaluates = job_.problem().evaluation && (position + batch_size()) / rows != position / rows;
    const bool checkpoints =
        job_.checkpointer() != nullptr && job_.checkpointer()->is_due(job_.steps_started());
    if (!stops && !evaluates && !checkpoints) continue;
    finish_steps(0);
    if (stops) return Ending::stopped;
    if (checkpoints) write_checkpoint(Ending::stopped);
    if (evaluates) evaluate();
  }
  finish_steps(0);
  return Ending::finished;
}

/// Waits for a device to idle, since reading would hold up one that computes on the same core, and with it
/// all the others. Bad data is not thrown until its step is due.
std::future<Examples> TrainingLoop::read_ahead(std::int64_t position) {
  job_.await_idle_device();
  std::packaged_task<Examples()> reading{[&] { return batch_at(position); }};
  reading();
  return reading.get_future();
}

Examples TrainingLoop::batch_at(std::int64_t position) {
  Examples batch = examples();
  batch.batch.rows = batch_size();
  std::atomic known = DataCheck::Rows::finite;
  Tensors rows = batches_->read(position, spare_cores(job_.plan().fit.plan), [&](const Tensor& part) {
    if (!is_finite(part)) known = DataCheck::Rows::unseen;
  });
  if (trimmer_) trimmer_->trim(rows);
  for (const auto& [name, tensor] : rows)
    (batch.tensors[name] = io::kept(tensor)).origin = examples().tensors.at(name).origin;
  job_.check_batch(batch, [&](std::int64_t row) { return batches_->row_at(position + row); }, known);
  return batch;
}

void TrainingLoop::finish_steps(std::size_t left, bool tells) {
  job_.finish_steps(left, [&](std::int64_t step, double loss, double seconds) {
    data_position_ += batch_size();
    if (Checkpointer* checkpointer = job_.checkpointer())
      checkpointer->state().data_position = data_position_;
    if (tells && options_.stepped)
      options_.stepped({step, step_count_, loss, static_cast<double>(batch_size()) / seconds});
  });
}

void TrainingLoop::evaluate() {
  if (!job_.problem().evaluation) return;
  const Evaluation evaluation = job_.evaluate(*job_.problem().evaluation);
  job_.keep_if_best(evaluation.loss);
  if (options_.evaluated) options_.evaluated(evaluation);
}

void TrainingLoop::write_checkpoint(Ending ending) {
  const std::optional<fs::path> path =
      job_.write_checkpoint(ending == Ending::bad_data ? &examples() : nullptr);
  if (path && options_.checkpointed) options_.checkpointed(*path);
}

/// Each place is tried even if the one before has failed, and then the first error is thrown.
void TrainingLoop::keep_work(Ending ending) {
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
  const auto announce = [&](const fs::path& path) {
    if (options_.saved) options_.saved(path);
  };
  const bool is_finished = ending == Ending::finished;
  const auto is_at_risk = [&] { return !is_kept && (is_finished || job_.steps_done() > 0); };
  if (job_.checkpointer() != nullptr) attempt([&] { write_checkpoint(ending); });
  const Save save = [&](const fs::path& path) { job_.save(path); };
  const Save save_adapter = [&](const fs::path& folder) { job_.save_adapter(folder); };
  if (!options_.save_adapter.empty() && (is_finished || is_at_risk()))
    attempt([&] { announce(save_result(save_adapter, options_.save_adapter, is_finished)); });
  if (!options_.save.empty() && (is_finished || is_at_risk()))
    attempt([&] { announce(save_result(save, options_.save, is_finished)); });
  if (!options_.fallback_save.empty() && is_at_risk())
    attempt([&] { announce(save_as_new(save, options_.fallback_save)); });
  if (error) std::rethrow_exception(error);
}

/// It throws nothing, so that the first error is the one reported.
void TrainingLoop::keep_work_after_error(Ending ending) try {
  if (job_.has_failed()) return;
  finish_steps(0, false);
  keep_work(ending);
} catch (const std::exception& error) {
  log::warning("while keeping the work so far: {}", error.what());
}

}  // namespace troupe::pipeline
