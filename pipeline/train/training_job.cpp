#include "pipeline/train/training_job.h"

#include <cmath>
#include <numeric>

#include "base/lists.h"
#include "base/log.h"
#include "model/export.h"
#include "pipeline/observe/training_report.h"
#include "pipeline/runtime/capacities.h"
#include "pipeline/train/optimizer_settings.h"

namespace troupe::pipeline {

TrainingJob::TrainingJob(std::shared_ptr<const graph::Model> model, TrainingConfig config,
                         std::shared_ptr<Peers> peers, actors::Runtime& runtime)
    : model_(std::move(model)), config_(std::move(config)), peers_(std::move(peers)), runtime_(runtime) {
  model_->check_weights();
  if (!config_.training.checkpoints.folder.empty()) {
    checkpointer_.emplace(config_.training.checkpoints);
    checkpointer_->check_loss(config_);
    history_.first_step = checkpointer_->state().step;
    log_ = StepLog{history_.first_step};
  }
  if (config_.choices.optimizer.scales_loss)
    loss_scale_ = checkpointer_ ? checkpointer_->state().loss_scale : LossScale{};
  set_devices(config_.choices.devices);
}

void TrainingJob::set_groups(std::vector<ParameterGroup> groups) {
  if (!std::ranges::equal(groups, config_.training.groups, {}, &ParameterGroup::patterns,
                          &ParameterGroup::patterns))
    refuse("only the numbers of the parameter groups can change, and not the groups or their patterns");
  TrainingOptions training = config_.training;
  training.groups = std::move(groups);
  if (optimizer_of(training, config_.choices.precision).has_momentum &&
      !config_.choices.optimizer.has_momentum)
    refuse("a job that has begun with no momentum has no state for one");
  config_.training = std::move(training);
}

void TrainingJob::set_devices(std::vector<Device> devices) {
  if (runner_) {
    runner_->set_devices(std::move(devices));
    config_.choices.devices = plan().fit.plan.devices;  // For a job that is defined anew.
    return;
  }
  TrainingChoices choices = config_.choices;
  choices.devices = std::move(devices);
  if (checkpointer_) checkpointer_->keep_layout(choices);
  choices.devices = measure_devices(std::move(choices.devices), model_, peers_.get());
  config_.choices = std::move(choices);
  if (problem_) problem_->choices.devices = config_.choices.devices;
  plan_.reset();
}

void TrainingJob::define(const io::StoredTensors& data, bool is_data_set,
                         const io::StoredTensors* evaluation) {
  ensure(steps_started() == history_.first_step, "a job is defined before its first step");
  if (runner_ && !statistics().rebalances.empty()) {
    const Plan& latest = plan().fit.plan;
    config_.choices.adopt({latest.devices,
                           {},
                           latest.replica_count(),
                           latest.devices.size() != config_.choices.devices.size()});
  }
  runner_.reset();
  plan_.reset();
  const graph::Loss loss = config_.loss_for(data);
  Examples examples = config_.examples_of(*model_, data, loss);
  std::int64_t rows = is_data_set ? config_.training.batch_size : examples.batch.rows;
  // A job may resume at a short batch, which must not cut the number of micro-batches for good.
  if (!is_data_set && checkpointer_ && checkpointer_->resumes() && !examples.batch.inputs.empty())
    rows = std::max(rows, checkpointer_->state().order.batch_size);
  problem_ = config_.problem_for(model_, std::move(examples), loss, rows);
  if (evaluation != nullptr) problem_->evaluation = examples_of(*evaluation);
  shapes_ = {};
  initial_state_ = initial_state(model_);
  if (checkpointer_) initial_state_ = checkpointer_->identify(config_, *problem_, std::move(initial_state_));
}

void TrainingJob::make_plan() {
  plan_ = problem().plan();
  if (checkpointer_) checkpointer_->note_plan(*plan_);
}

StepRunner& TrainingJob::start() {
  if (failure_) std::rethrow_exception(failure_);
  if (runner_) return *runner_;
  if (!plan_) make_plan();
  const PipelineOptions& options = config_.pipeline;
  const Engine::Setup engine{model_, {}, options.timeout, runtime_, observer_, peers_};
  return runner_.emplace(StepRunner::Setup{engine, *problem_, *plan_, initial_state_, config_.training.seed,
                                           options.slowdown_patience, steps_done(),
                                           checkpointer_ && checkpointer_->resumes()});
}

Examples TrainingJob::examples_of(const io::StoredTensors& data) const {
  return config_.examples_of(*model_, data, problem().objective.loss());
}

void TrainingJob::check_batch(const Examples& batch, const DataCheck::RowNumber& number,
                              DataCheck::Rows rows) {
  shape_of(batch)->check.check(batch, 0, batch.batch.rows, number, rows);
}

std::shared_ptr<const TrainingJob::BatchShape> TrainingJob::shape_of(const Examples& batch) {
  if (auto known = shapes_.find(batch.tensors)) return known;
  const InputSignature signature = signature_of(batch);
  Examples stand_ins{signature.stand_ins(), batch.batch};
  const Objective& first = problem_->objective;
  const bool is_first = problem_->signature().matches(batch.tensors);
  if (batch.batch.rows == 0) refuse("the batch has no rows");
  TrainingProblem own =
      is_first ? TrainingProblem{std::move(stand_ins), {}, problem_->choices, first}
               : config_.problem_for(model_, std::move(stand_ins), first.loss(), batch.batch.rows);
  if (own.objective.changed() != first.changed())
    refuse("with a batch of these shapes the model trains other weights than with the first batch");
  DataCheck check{own.objective, batch, batch.batch.rows, false};
  auto shape = std::make_shared<const BatchShape>(BatchShape{std::move(own), std::move(check)});
  shapes_.insert({signature, shape, 1_KiB * model_->nodes.size()});
  return shape;
}

void TrainingJob::start_step(Examples batch, std::optional<std::int64_t> step_count,
                             std::function<Examples()> redraw) {
  StepSettings settings{
      group_settings(config_.training, config_.choices.optimizer.rule, steps_started(), step_count)};
  start();
  adjust_loss_scale();
  if (loss_scale_) settings = {std::move(settings.groups), loss_scale_->skipped_steps, loss_scale_->factor};
  const bool was_idle = under_way_.empty();
  under_way_.push_back(submit(batch, steps_started(), settings));
  if (was_idle) last_finished_ = std::chrono::steady_clock::now();
  if (loss_scale_) last_scaled_ = under_way_.back();

  Bytes held;
  for (const auto& [name, tensor] : batch.tensors)
    held += redraw ? Bytes{} : tensor.type.bytes() + Bytes{sizeof tensor};
  log_.add({redraw ? std::move(redraw) : [own = std::move(batch)] { return own; }, std::move(settings)},
           held);
  if (peers_ || plan().fit.plan.devices.size() == 1) log_.forget();
}

PendingStep TrainingJob::submit(Examples batch, std::int64_t number, const StepSettings& settings) {
  if (!runner_->takes(batch)) runner_->prepare(shape_of(batch)->problem);
  return runner_->step(std::move(batch), number, settings);
}

bool TrainingJob::recover() {
  if (!runner_ || !statistics().failed_ranks) return false;
  const auto restart = [&] {
    if (!log_.steps()) {
      if (!peers_ && plan().fit.plan.devices.size() > 1)
        log::warning(
            "the job cannot recover, since it has not kept all batches since step {}; write checkpoints more "
            "often",
            log_.first_step());
      return false;
    }
    const std::optional<StateSource> state =
        log_.first_step() == history_.first_step
            ? initial_state_
            : checkpointer_->state_after(log_.first_step(), initial_state(model_));
    return state && runner_->recover(*state, log_.first_step());
  };
  if (!restart()) return false;
  retrying([&] { replay(); }, restart);
  return true;
}

/// The steps that were under way are so again.
void TrainingJob::replay() {
  std::optional<PendingStep> previous;
  for (std::int64_t number = log_.first_step(); const auto& [batch, settings] : *log_.steps()) {
    const PendingStep next = submit(batch(), number, settings);
    if (previous) previous->get();
    previous = number < steps_done() ? std::optional{next} : std::nullopt;
    if (number >= steps_done()) under_way_[number - steps_done()] = next;
    ++number;
  }
  if (previous) previous->get();
  if (last_scaled_ && !under_way_.empty()) last_scaled_ = under_way_.back();
}

/// It waits for the step before, so steps with a scaled loss do not overlap.
void TrainingJob::adjust_loss_scale() try {
  if (!last_scaled_) return;
  loss_scale_->note_step(recovering([&] { return last_scaled_->get(); }).has_overflowed);
  last_scaled_.reset();
  if (loss_scale_->is_exhausted())
    fail("training has diverged: the gradient is not finite at any scale of the loss");
  history_.skipped_steps = loss_scale_->skipped_steps;
  if (checkpointer_) checkpointer_->state().loss_scale = *loss_scale_;
} catch (...) {
  failure_ = std::current_exception();
  throw;
}

void TrainingJob::finish_steps(std::size_t left, const StepListener& listener) {
  while (under_way_.size() > left) {
    if (failure_) std::rethrow_exception(failure_);
    const std::int64_t step = steps_done();
    try {
      const StepResult result = recovering([&] { return under_way_.front().get(); });
      const double loss = result.loss;
      const auto finished = std::max(result.finished, last_finished_);
      if (!std::isfinite(loss)) {
        fail(
            "training has diverged: the loss of step {} is {}; try a lower --lr or --clip-norm, and check "
            "the data{}",
            step, loss, checkpointer_ ? ". The last checkpoint is untouched" : "");
      }
      history_.losses.push_back(loss);
      history_.step_seconds.push_back(
          std::chrono::duration<double>{finished - std::exchange(last_finished_, finished)}.count());
    } catch (...) {
      failure_ = std::current_exception();  // The step has left half of its gradients behind.
      throw;
    }
    under_way_.pop_front();
    if (under_way_.empty()) adjust_loss_scale();
    if (checkpointer_) checkpointer_->state().step = steps_done();
    if (listener) listener(step, history_.losses.back(), history_.step_seconds.back());
  }
}

Evaluation TrainingJob::evaluate(const Examples& examples) {
  const Evaluation evaluation = recovering([&] { return start().evaluate(examples); });
  history_.evaluations.emplace_back(steps_done(), evaluation);
  return evaluation;
}

std::optional<std::filesystem::path> TrainingJob::write_checkpoint(const Examples* bad_data) {
  if (failure_) std::rethrow_exception(failure_);
  // The devices would be a step ahead of what the checkpoint says.
  if (!under_way_.empty()) refuse("a checkpoint cannot be written while a step is under way");
  if (!checkpointer_ || !runner_) return std::nullopt;
  std::optional<std::filesystem::path> path =
      recovering([&] { return checkpointer_->write(*runner_, bad_data); });
  log_ = StepLog{steps_done()};
  return path;
}

void TrainingJob::keep_if_best(double evaluation_loss) {
  if (checkpointer_) recovering([&] { checkpointer_->keep_if_best(start(), evaluation_loss); });
}

graph::TrainedBytes TrainingJob::trained_bytes(graph::ParameterIndex index) {
  if (failure_) std::rethrow_exception(failure_);
  if (!runner_ && steps_done() > 0)
    refuse("a trainer that resumes has its weights only once it has seen a batch; call `prepare` first");
  if (!runner_ || !problem_->objective.changed()[index]) return nullptr;
  return [this, index](const memory::ByteSink& sink) { read_trained(*runner_, *model_, index, sink); };
}

void TrainingJob::save(const std::filesystem::path& path, const std::vector<std::string>& stages) {
  Shapes shapes;
  if (runner_)
    shapes = bind_rows(problem_->examples.tensors, problem_->examples.batch, plan().step.rows.front()).shapes;
  recovering([&] {
    modeling::save_model(*model_, path, stages, shapes, std::bind_front(&TrainingJob::trained_bytes, this));
  });
}

void TrainingJob::save_adapter(const std::filesystem::path& folder) {
  recovering(
      [&] { modeling::save_adapter(*model_, folder, std::bind_front(&TrainingJob::trained_bytes, this)); });
}

void TrainingJob::check_saving(const std::filesystem::path& path,
                               const std::filesystem::path& adapter_folder) const {
  if (!path.empty()) const io::OutputFile can_be_made{path};
  modeling::check_saving(*model_, path, adapter_folder, problem().objective.changed());
}

Tensors TrainingJob::trained_weights() {
  Tensors weights;
  for (graph::ParameterIndex index = 0; const graph::ModelParameter& parameter : model_->parameters) {
    if (const graph::TrainedBytes read = trained_bytes(index++))
      recovering([&] { read(io::sink_into(weights[parameter.name] = Tensor{parameter.type})); });
  }
  return weights;
}

Report TrainingJob::report(double other_seconds) {
  if (!plan_) refuse("there is no plan until the trainer has seen a batch");
  const std::vector<StageReport> stages =
      runner_ ? recovering([&] { return runner_->drain(); }) : std::vector<StageReport>{};
  Report report = report_of(problem_->objective, plan());
  history_.trainable = report.training->trainable;
  report.training = history_;
  const double seconds =
      std::reduce(history_.step_seconds.begin(), history_.step_seconds.end(), other_seconds);
  if (runner_) report.measure(seconds, stages, statistics().rebalances);
  return report;
}

}  // namespace troupe::pipeline
