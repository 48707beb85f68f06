#include "troupe/trainer.h"

#include <cmath>
#include <numeric>

#include "base/log.h"
#include "base/text.h"
#include "pipeline/api/export.h"
#include "pipeline/api/membership.h"
#include "pipeline/api/recipe.h"
#include "pipeline/api/statistics.h"
#include "pipeline/api/tensors.h"
#include "pipeline/report/observation_files.h"
#include "pipeline/report/training_report.h"
#include "pipeline/run/capacities.h"
#include "pipeline/train/data_check.h"
#include "pipeline/train/snapshot.h"

namespace troupe {

class Trainer::Implementation {
 public:
  Implementation(Model model, const PipelineOptions& options, TrainingOptions training)
      : model_(std::move(model)),
        assembly_(std::make_shared<api::Assembly>(*model_.definition_, true)),
        recipe_(api::recipe_of(options, training)),
        membership_(api::Membership::Part::leader, *assembly_, options, &training),
        rate_factor_(std::move(training.learning_rate_factor)) {
    set_devices(options.devices);
    assembly_->check(options, recipe_.choices.devices.size());
    assembly_->check_weights();
  }

  ~Implementation() {
    try {
      if (!trainer_ || !observer_->records()) return;
      failure_ ? files_.salvage(*assembly_, observer_->recording())
               : files_.write(measured(), observer_->recording());
    } catch (const std::exception& error) {
      log::warning("the trace or the page was not written: {}", error.what());
    }
  }

  void prepare(const Tensors& batch) {
    const pipeline::Examples examples = admit(batch);
    if (!trainer_) start();
  }

  void run(const Source& source, const Listener& listener) {
    std::future<pipeline::StepResult> ahead;
    try {
      while (const std::optional<Tensors> batch = source(started_count_)) {
        if (auto earlier = std::exchange(ahead, start_step(*batch)); earlier.valid())
          finish_step(earlier, listener);
      }
    } catch (...) {
      if (ahead.valid() && !failure_) finish_step(ahead, nullptr);
      throw;
    }
    if (ahead.valid()) finish_step(ahead, listener);
  }

  double step(const Tensors& batch) {
    std::future<pipeline::StepResult> result = start_step(batch);
    return finish_step(result, nullptr);
  }

  void set_devices(std::vector<Device> devices) {
    if (trainer_) {
      trainer_->set_devices(std::move(devices));
    } else {
      recipe_.choices.devices = pipeline::measure_devices(membership_.or_default(std::move(devices)),
                                                          assembly_, membership_.peers().get());
    }
  }

  Model model() {
    Model trained = model_;
    Tensors& weights = trained.edit().trained;
    for (graph::ParameterIndex index = 0; const graph::ModelParameter& parameter : assembly_->parameters) {
      const graph::TrainedBytes read = trained_bytes(index++);
      if (!read) continue;
      const std::span<std::byte> bytes = (weights[parameter.name] = Tensor{parameter.type}).bytes();
      read([&](std::size_t offset, std::span<const std::byte> part) {
        std::ranges::copy(part, bytes.subspan(offset).begin());
      });
    }
    return trained;
  }

  void save(const std::filesystem::path& path, const std::vector<std::string>& stages) {
    Shapes shapes;
    if (trainer_) shapes = bind_rows(first_.tensors, first_.batch, trainer_->plan().step.rows.front()).shapes;
    api::save_stages(*assembly_, path, stages, shapes,
                     [this](graph::ParameterIndex index) { return trained_bytes(index); });
  }

  std::vector<StageStatistics> statistics() const {
    return api::stage_statistics(trainer_ ? trainer_->statistics() : pipeline::Statistics{}, *assembly_);
  }

  pipeline::Report planned() const {
    if (!trainer_) refuse("there is no plan until the trainer has seen a batch");
    return report_of(*objective_, trainer_->plan());
  }

  pipeline::Report measured() {
    pipeline::Report report = planned();
    const std::vector<pipeline::StageReport> stages = trainer_->drain();
    report.training->losses = losses_;
    report.training->step_seconds = step_seconds_;
    report.measure(std::reduce(step_seconds_.begin(), step_seconds_.end()), stages,
                   trainer_->statistics().rebalances);
    return report;
  }

 private:
  /// Until a batch has been planned for, each one settles the objective anew.
  pipeline::Examples admit(const Tensors& batch) {
    if (failure_) std::rethrow_exception(failure_);
    // A step may outlast the call that brings its batch.
    io::StoredTensors data = api::stored_all(batch, api::host_copy);
    for (auto& [name, tensor] : data) tensor.origin = quote(name);
    const graph::Loss loss = trainer_ ? objective_->loss() : recipe_.loss_for(data);
    pipeline::Examples examples =
        pipeline::Examples::of(*assembly_, data, recipe_.labels, loss, recipe_.whole);
    if (!trainer_) {
      const std::int64_t rows = recipe_.choices.batch_size = examples.batch.rows;
      objective_.emplace(assembly_, loss, recipe_.trainable, examples, rows, recipe_.padding,
                         recipe_.observation, recipe_.choices.precision.value());
      data_check_.emplace(*objective_, examples, rows, false);
      first_ = examples;
    }
    check_like_first(examples);
    return examples;
  }

  void start() {
    // Made ahead: GCC 12 destroys a nested initializer twice if a later one throws.
    pipeline::TrainingPlan plan = plan_training(*objective_, first_, nullptr, recipe_.choices);
    const pipeline::Trainer::Premises premises{&*objective_, &first_, nullptr, recipe_.choices};
    trainer_.emplace(pipeline::Trainer::Setup{.model = assembly_,
                                              .loss = objective_->loss(),
                                              .plan = std::move(plan),
                                              .initial_state = pipeline::initial_state(assembly_),
                                              .seed = recipe_.seed,
                                              .timeout = recipe_.timeout,
                                              .observer = observer_,
                                              .premises = premises,
                                              .slowdown_patience = recipe_.slowdown_patience,
                                              .peers = membership_.peers()});
  }

  void check_values(const pipeline::Examples& examples) {
    if (!is_loss_clear_) recipe_.check_loss_is_clear(examples, objective_->loss());
    data_check_->check(examples, 0, examples.batch.rows);
    // Labels that are all 0 do not show yet what they are.
    is_loss_clear_ = is_loss_clear_ || largest_binary_label(examples) != 0;
  }

  void check_like_first(const pipeline::Examples& examples) const {
    for (const auto& [name, tensor] : first_.tensors) {
      const TensorType& type = tensor.type;
      const auto found = examples.tensors.find(name);
      if (found != examples.tensors.end() && found->second.type == type) continue;
      refuse("{} was {} in the first batch, and is {} now; every batch must be alike",
             quote(name == graph::labels_input ? recipe_.labels : name), to_string(type),
             found != examples.tensors.end() ? to_string(found->second.type) : "missing");
    }
  }

  std::future<pipeline::StepResult> start_step(const Tensors& batch) {
    pipeline::Examples examples = admit(batch);
    check_values(examples);
    if (!trainer_) start();
    const double rate = recipe_.learning_rate.peak * (rate_factor_ ? rate_factor_(started_count_) : 1);
    if (!std::isfinite(rate) || rate < 0)
      refuse("the learning rate of step {} cannot be {}", started_count_, rate);
    if (started_count_ == std::ssize(losses_)) last_finished_ = std::chrono::steady_clock::now();
    auto result = trainer_->step(std::move(examples), started_count_, rate);
    ++started_count_;
    return result;
  }

  double finish_step(std::future<pipeline::StepResult>& result, const Listener& listener) {
    const std::int64_t step = std::ssize(losses_);
    try {
      const auto [loss, finished] = result.get();
      if (!std::isfinite(loss)) fail("training has diverged: the loss of step {} is {}", step, loss);
      losses_.push_back(loss);
      step_seconds_.push_back(
          std::chrono::duration<double>{finished - std::exchange(last_finished_, finished)}.count());
    } catch (...) {
      failure_ = std::current_exception();  // The step has left half of its gradients behind.
      throw;
    }
    if (listener) listener(step, losses_.back());
    return losses_.back();
  }

  graph::TrainedBytes trained_bytes(graph::ParameterIndex index) {
    if (failure_) std::rethrow_exception(failure_);
    if (!trainer_ || !objective_->changed()[index]) return nullptr;
    return [this, index](const memory::ByteSink& sink) { read_trained(*trainer_, *assembly_, index, sink); };
  }

  Model model_;
  std::shared_ptr<const api::Assembly> assembly_;
  pipeline::Recipe recipe_;
  api::Membership membership_;
  std::function<double(std::int64_t)> rate_factor_;
  std::shared_ptr<pipeline::Observer> observer_ = std::make_shared<pipeline::Observer>(recipe_.observation);
  pipeline::ObservationFiles files_{recipe_.observation, "Training"};

  std::optional<pipeline::Objective> objective_;
  pipeline::Examples first_;  ///< The batch that it planned for.
  std::optional<pipeline::Trainer> trainer_;
  std::optional<pipeline::DataCheck> data_check_;
  bool is_loss_clear_ = false;

  std::int64_t started_count_ = 0;
  std::vector<double> losses_;
  std::vector<double> step_seconds_;
  std::chrono::steady_clock::time_point last_finished_;
  std::exception_ptr failure_;
};

Trainer::Trainer(const Model& model, const PipelineOptions& options, TrainingOptions training)
    : implementation_(std::make_unique<Implementation>(model, options, std::move(training))) {}

void Trainer::follow(const Model& model, const PipelineOptions& options, const TrainingOptions& training) {
  const auto assembly = std::make_shared<const api::Assembly>(*model.definition_, true);
  pipeline::Role role = pipeline::training_role(assembly, api::recipe_of(options, training));
  api::Membership{api::Membership::Part::follower, *assembly, options, &training}.follow(std::move(role));
}

Trainer::~Trainer() = default;
Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;

void Trainer::prepare(const Tensors& batch) { implementation_->prepare(batch); }
double Trainer::step(const Tensors& batch) { return implementation_->step(batch); }
void Trainer::run(const Source& source, const Listener& listener) { implementation_->run(source, listener); }
void Trainer::set_devices(std::vector<Device> devices) { implementation_->set_devices(std::move(devices)); }
Model Trainer::model() { return implementation_->model(); }

void Trainer::save(const std::filesystem::path& onnx_file, const std::vector<std::string>& stages) {
  implementation_->save(onnx_file, stages);
}

std::vector<StageStatistics> Trainer::statistics() const { return implementation_->statistics(); }
std::string Trainer::plan() const { return plan_table(implementation_->planned()); }
std::string Trainer::report() { return to_json(implementation_->measured()); }

}  // namespace troupe
