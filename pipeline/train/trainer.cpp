#include "troupe/trainer.h"

#include <numeric>

#include "base/log.h"
#include "base/text.h"
#include "model/composed_model.h"
#include "pipeline/job/job_context.h"
#include "pipeline/job/job_data.h"
#include "pipeline/job/stage_statistics.h"
#include "pipeline/observe/page.h"
#include "pipeline/observe/training_report.h"
#include "pipeline/schedule/csv.h"
#include "pipeline/train/training_loop.h"

namespace troupe {
namespace {

using modeling::ModelDefinition;

modeling::FileGuard files_of(const TrainingOptions& training) {
  modeling::FileGuard files;
  if (pipeline::names_schedule_file(training.schedule)) files.reads("schedule", training.schedule);
  if (const std::filesystem::path& folder = training.checkpoints.folder; !folder.empty()) {
    for (std::filesystem::path& path : pipeline::checkpoint_files(folder))
      files.reads("checkpoint", std::move(path));
    files.writes("the checkpoints", folder);
  }
  return files;
}

pipeline::TrainingConfig config_of(const pipeline::JobContext& context, const Model& model,
                                   TrainingOptions training) {
  pipeline::TrainingConfig config{context.options, std::move(training),
                                  ModelDefinition::of(model).onnx_options};
  context.planner_io.settle(config.choices);
  return config;
}

/// A step may outlast the call that brings its batch.
io::StoredTensors copied(const Tensors& batch) {
  io::StoredTensors tensors;
  for (const auto& [name, tensor] : batch)
    (tensors[name] = io::kept(io::host_copy(tensor))).origin = quote(name);
  return tensors;
}

}  // namespace

class Trainer::Implementation {
 public:
  Implementation(Model model, const PipelineOptions& options, TrainingOptions training)
      : model_(std::move(model)),
        context_(model_, options, &training, files_of(training)),
        job_(std::in_place, context_.model, config_of(context_, model_, std::move(training)),
             context_.membership.peers()) {}

  ~Implementation() {
    try {
      close();
    } catch (const std::exception& error) {
      log::warning("while closing the trainer: {}", error.what());
    }
  }

  pipeline::TrainingJob& job() {
    if (!job_) refuse("the trainer is closed");
    return *job_;
  }

  void prepare(const Tensors& batch) {
    admit(batch);
    start();
  }

  double step(const Tensors& batch) {
    start_step(batch);
    finish_steps(0, nullptr);
    return job_->history().losses.back();
  }

  void run(const Source& source, const Listener& listener) {
    try {
      while (const std::optional<Tensors> batch = source(job().steps_started())) {
        start_step(*batch);
        finish_steps(1, listener);
      }
    } catch (...) {
      if (job_ && !job_->has_failed()) job_->finish_steps(0);
      throw;
    }
    finish_steps(0, listener);
    job_->write_checkpoint();
  }

  FitResult fit(const Dataset& dataset, const FitOptions& options) {
    if (job().steps_started() != job_->history().first_step)
      refuse("`fit` is for a trainer that has taken no step");
    protect(dataset, options);
    has_batch_shapes_ = false;
    const std::string& labels = job_->config().training.labels;
    const pipeline::JobData data{*context_.model, dataset, labels};
    std::optional<pipeline::JobData> evaluation;
    if (options.evaluation) evaluation.emplace(*context_.model, *options.evaluation, labels);
    std::optional<pipeline::TrainingLoop> loop;
    data.explaining([&] {
      loop.emplace(*job_, data.tensors(), evaluation ? &evaluation->tensors() : nullptr, watched(options));
    });
    write_plan();
    if (options.planned) options.planned(summary());

    start();
    if (options.loaded) options.loaded();
    const auto started = std::chrono::steady_clock::now();
    has_unfinished_fit_ = true;
    FitResult result{.is_finished = loop->run(), .step_count = loop->step_count()};
    has_unfinished_fit_ = false;
    const pipeline::Report::Training& history = job_->history();
    result.losses = history.losses;
    result.seconds = std::chrono::duration<double>{std::chrono::steady_clock::now() - started}.count();
    other_seconds_ = result.seconds - std::reduce(history.step_seconds.begin(), history.step_seconds.end());
    return result;
  }

  Evaluation evaluate(const Dataset& dataset) {
    protect(dataset, {});
    const pipeline::JobData data{*context_.model, dataset, job().config().training.labels};
    return data.explaining([&] {
      // With no batch to go by, it plans for this data, and anew for the first batch.
      if (!has_batch_shapes_) job_->define(data.tensors(), true, &data.tensors());
      const pipeline::Examples examples = job_->examples_of(data.tensors());
      const pipeline::TrainingProblem& problem = job_->problem();
      job_->config().check_loss_is_clear(examples, problem.objective.loss());
      check_evaluation_data(problem.objective, examples, problem.choices.batch_size);
      return job_->evaluate(examples);
    });
  }

  void close() {
    if (!job_) return;
    steps_done_ = job_->steps_done();
    std::exception_ptr error;
    try {
      if (!job_->has_failed() && !has_unfinished_fit_) job_->write_checkpoint();
      write_observations();
    } catch (...) {
      error = std::current_exception();
    }
    job_.reset();
    if (error) std::rethrow_exception(error);
  }

  void set_devices(std::vector<Device> devices) {
    job().set_devices(context_.membership.or_default(std::move(devices)));
  }

  Model model() { return ModelDefinition::with_weights(model_, job().trained_weights()); }

  void save(const std::filesystem::path& path, const std::vector<std::string>& stages) {
    modeling::FileGuard files = context_.files;
    writes_model(files, "the model", path, false);
    files.check();
    job().save(path, stages);
  }

  void save_adapter(const std::filesystem::path& folder) {
    modeling::FileGuard{context_.files}.writes_adapter(folder).check();
    job().save_adapter(folder);
  }

  void check_saving(const std::filesystem::path& path, const std::filesystem::path& folder) {
    if (!job().is_planned()) refuse("it is not known what will be saved until the trainer has seen a batch");
    protect({}, {.save = path, .save_adapter = folder});
    job_->check_saving(path, folder);
  }

  std::string page() {
    const pipeline::Report report = measured();
    return to_html(report, job_->observer().recording(),
                   context_.observation_files ? context_.observation_files->title() : "");
  }

  std::int64_t steps_done() const { return job_ ? job_->steps_done() : steps_done_; }

  std::vector<StageStatistics> statistics() const {
    return stage_statistics(job_ ? job_->statistics() : pipeline::Statistics{}, *context_.model);
  }

  pipeline::Report planned() {
    if (!job().is_planned()) refuse("there is no plan until the trainer has seen a batch");
    return report_of(job_->problem().objective, job_->plan());
  }

  pipeline::Report measured() { return job().report(other_seconds_); }

 private:
  /// Until a batch has been planned for, each one defines the job anew.
  pipeline::Examples admit(const Tensors& batch) {
    const io::StoredTensors data = copied(batch);
    if (!has_batch_shapes_) job().define(data, false);
    return job().examples_of(data);
  }

  void start() {
    job_->start();
    if (!std::exchange(has_batch_shapes_, true)) write_plan();
  }

  void start_step(const Tensors& batch) {
    if (job().config().training.checkpoints.keep_best && !job_->config().training.checkpoints.resume)
      refuse("the best checkpoint is kept only by a `fit` of a whole data set, in arrays or files");
    pipeline::Examples examples = admit(batch);
    if (!is_loss_clear_) job_->config().check_loss_is_clear(examples, job_->problem().objective.loss());
    job_->check_batch(examples);
    // Labels that are all 0 do not show yet what they are.
    is_loss_clear_ = is_loss_clear_ || largest_binary_label(examples) != 0;
    start();
    has_unfinished_fit_ = false;
    job_->start_step(std::move(examples), job_->config().training.steps);
  }

  /// It finishes all if a checkpoint is due.
  void finish_steps(std::size_t left, const Listener& listener) {
    const pipeline::Checkpointer* checkpointer = job_->checkpointer();
    const bool checkpoints = checkpointer != nullptr && checkpointer->is_due(job_->steps_started());
    job_->finish_steps(checkpoints ? 0 : left, [&](std::int64_t step, double loss, double /*seconds*/) {
      if (listener) listener(step, loss);
    });
    if (checkpoints) job_->write_checkpoint();
    follow_devices_file();
  }

  void follow_devices_file() {
    context_.devices_file.look([&](std::vector<Device> devices) { job_->set_devices(std::move(devices)); });
  }

  /// The user's options, with the devices and the other ranks heeded between steps.
  FitOptions watched(const FitOptions& given) {
    FitOptions options = given;
    options.stepped = [this, &given](const FitOptions::Step& step) {
      for (const pipeline::Rebalance& rebalance : job_->statistics().rebalances) {
        if (given.rebalanced && rebalance.step == step.number) given.rebalanced(describe(rebalance, "step"));
      }
      if (step.number + 2 < step.count) follow_devices_file();  // The next step is under way already.
      if (given.stepped) given.stepped(step);
    };
    options.should_stop = [this, &given] {
      return (given.should_stop && given.should_stop()) || context_.membership.is_asked_to_stop();
    };
    return options;
  }

  /// Throws Refusal if an output would replace the data, and then writes none.
  void protect(const Dataset& data, const FitOptions& options) try {
    modeling::FileGuard files = context_.files;
    files.reads(data).reads(options.evaluation.value_or(Dataset{})).writes_adapter(options.save_adapter);
    writes_model(files, "--save", options.save, !options.save_adapter.empty());
    // If that name is taken, the model gets another.
    std::error_code ignored;
    if (options.save.empty() && !std::filesystem::exists(options.fallback_save, ignored))
      files.writes("the trained model", options.fallback_save);
    files.check();
  } catch (const Refusal&) {
    context_.observation_files.reset();
    throw;
  }

  /// A stored adapter is worth nothing without the weights that it was trained on, so those must then stay.
  void writes_model(modeling::FileGuard& files, std::string name, const std::filesystem::path& path,
                    bool saves_adapter) {
    const bool needs_base =
        (saves_adapter || job().checkpointer() != nullptr) &&
        std::ranges::any_of(context_.model->parameters, &graph::ModelParameter::in_adapter);
    needs_base ? files.writes(std::move(name), path) : files.writes_model(std::move(name), path);
  }

  void write_plan() { context_.planner_io.write(context_.options, job_->problem().objective, job_->plan()); }

  PlanSummary summary() {
    PlanSummary summary = context_.summary_of(planned());
    summary.text.insert(0, describe_training(job_->problem().objective, job_->plan()) + '\n');
    return summary;
  }

  void write_observations() {
    std::optional<pipeline::ObservationFiles>& files = context_.observation_files;
    if (!files || !files->wants_any() || job_->statistics().plan == nullptr) return;
    if (job_->has_failed() || has_unfinished_fit_) {
      files->salvage(*context_.model, job_->observer().recording());
    } else {
      const pipeline::Report report = measured();
      files->write(report, job_->observer().recording());
    }
  }

  Model model_;
  pipeline::JobContext context_;
  std::optional<pipeline::TrainingJob> job_;  ///< Absent once it is closed.
  bool has_batch_shapes_ = false;
  bool is_loss_clear_ = false;
  bool has_unfinished_fit_ = false;  ///< It has thrown, and has kept what it could.
  double other_seconds_ = 0;
  std::int64_t steps_done_ = 0;
};

Trainer::Trainer(const Model& model, const PipelineOptions& options, TrainingOptions training)
    : implementation_(std::make_unique<Implementation>(model, options, std::move(training))) {}

void Trainer::follow(const Model& model, const PipelineOptions& options, const TrainingOptions& training,
                     const std::function<bool()>& should_stop) {
  const std::shared_ptr<const graph::Model> composed = compose(ModelDefinition::of(model), true);
  const auto set_up = [&] {
    pipeline::TrainingConfig config{options, training};
    std::string notes;
    config.choices.hints = pipeline::read_measurements(options.planning, *composed, notes);
    return training_follower(composed, std::move(config));
  };
  pipeline::Membership{pipeline::Membership::Part::follower, *composed, options, &training}.follow(
      set_up, should_stop);
}

Trainer::~Trainer() = default;
Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;

void Trainer::prepare(const Tensors& batch) { implementation_->prepare(batch); }
double Trainer::step(const Tensors& batch) { return implementation_->step(batch); }
void Trainer::run(const Source& source, const Listener& listener) { implementation_->run(source, listener); }
FitResult Trainer::fit(const Dataset& data, const FitOptions& options) {
  return implementation_->fit(data, options);
}
Evaluation Trainer::evaluate(const Dataset& data) { return implementation_->evaluate(data); }

void Trainer::checkpoint() {
  if (implementation_->job().checkpointer() == nullptr) refuse("the options name no folder for checkpoints");
  implementation_->job().write_checkpoint();
}

std::int64_t Trainer::steps_done() const { return implementation_->steps_done(); }
void Trainer::close() { implementation_->close(); }
void Trainer::set_devices(std::vector<Device> devices) { implementation_->set_devices(std::move(devices)); }
Model Trainer::model() { return implementation_->model(); }

void Trainer::set_groups(std::vector<ParameterGroup> groups) {
  implementation_->job().set_groups(std::move(groups));
}
Tensors Trainer::weights() { return implementation_->job().trained_weights(); }

void Trainer::save(const std::filesystem::path& file, const std::vector<std::string>& stages) {
  implementation_->save(file, stages);
}

void Trainer::save_adapter(const std::filesystem::path& folder) { implementation_->save_adapter(folder); }

void Trainer::check_saving(const std::filesystem::path& file, const std::filesystem::path& adapter_folder) {
  implementation_->check_saving(file, adapter_folder);
}

std::vector<StageStatistics> Trainer::statistics() const { return implementation_->statistics(); }
std::string Trainer::plan() const { return plan_table(implementation_->planned()); }
std::string Trainer::page() { return implementation_->page(); }
std::string Trainer::report() { return to_json(implementation_->measured()); }

}  // namespace troupe
