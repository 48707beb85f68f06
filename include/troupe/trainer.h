#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "troupe/dataset.h"
#include "troupe/model.h"
#include "troupe/pipeline_options.h"
#include "troupe/plan_summary.h"
#include "troupe/statistics.h"
#include "troupe/training_options.h"

namespace troupe {

/// What Trainer::fit needs besides its data. Each function that is set is called on the thread that calls it.
struct FitOptions {
  struct Step {
    std::int64_t number = 0;  ///< Counted from 0.
    std::int64_t count = 0;   ///< Of the whole job.
    double loss = 0;
    double rows_per_second = 0;
  };

  /// Scored after each epoch, and at the end.
  std::optional<Dataset> evaluation;

  /// Where the trained model goes, and its adapter. Only a job that has finished replaces either.
  std::filesystem::path save;
  std::filesystem::path save_adapter;

  /// For work that neither those nor a checkpoint keep. If the name is taken, it gets a number.
  std::filesystem::path fallback_save;

  std::function<void(const PlanSummary&)> planned;  ///< Before any device is loaded.
  std::function<void()> loaded;                     ///< Before the first step.
  std::function<void(const Step&)> stepped;
  std::function<void(const std::string& line)> rebalanced;
  std::function<void(const Evaluation&)> evaluated;
  std::function<void(const std::filesystem::path&)> checkpointed;
  std::function<void(const std::filesystem::path&)> saved;
  std::function<bool()> should_stop;  ///< Asked after each step.
};

struct FitResult {
  bool is_finished = false;  ///< If not, `should_stop` has stopped it.
  std::int64_t step_count = 0;
  std::vector<double> losses;  ///< Of the steps that this call took.
  double seconds = 0;
};

/// Trains a model as a pipeline. One thread uses it at a time.
///
/// It plans for the first batch, and takes others of any shape that fits. A batch with a NaN, or an id or
/// label out of range, is refused by row before its step. That changes nothing, and the next batch may
/// follow. After a step has failed, every later one does.
class Trainer {
 public:
  /// Gives the batch for a step, counted from 0 with any resumed ones, or nothing to stop.
  using Source = std::function<std::optional<Tensors>(std::int64_t step)>;
  using Listener = std::function<void(std::int64_t step, double loss)>;

  /// Throws Refusal, naming the stage, for wrong wiring, types or shapes.
  explicit Trainer(const Model& model, const PipelineOptions& options = {}, TrainingOptions training = {});

  /// As `close`, but it only logs what fails.
  ~Trainer();

  /// As Pipeline::follow, while rank 0 has a Trainer of the same arguments. `should_stop` can stop its `fit`.
  static void follow(const Model& model, const PipelineOptions& options, const TrainingOptions& training = {},
                     const std::function<bool()>& should_stop = {});

  Trainer(Trainer&&) noexcept;
  Trainer& operator=(Trainer&&) noexcept;

  /// Plans and loads the devices, which the first step would otherwise do. Only the batch's shapes count.
  /// Throws Refusal if nothing fits.
  void prepare(const Tensors& batch);

  /// Takes one step on the model's inputs and the labels, and gives the loss before it.
  double step(const Tensors& batch);

  /// Takes steps until the source ends. Each starts before the one ahead is reported, so no device idles.
  void run(const Source& source, const Listener& listener = {});

  /// A whole job, for a trainer that has taken no step: it goes through the data in batches, evaluates,
  /// writes checkpoints, and saves. Unless a step itself fails, what it has learnt is kept however it ends.
  FitResult fit(const Dataset& data, const FitOptions& options = {});

  /// Over all of the data, with no dropout.
  Evaluation evaluate(const Dataset& data);

  /// Writes a checkpoint now, unless the latest is of this step. `run` and `close` end with one too.
  void checkpoint();

  /// With those of the checkpoint that it resumes from.
  std::int64_t steps_done() const;

  /// Writes a checkpoint and the options' files, and frees the devices. It takes no more steps.
  void close();

  /// Moves to these devices before the next step. Throws Refusal, and the plan stays, if that cannot be done.
  void set_devices(std::vector<Device> devices);

  /// Gives the options' groups other numbers, from the next step on. Their patterns must stay.
  void set_groups(std::vector<ParameterGroup> groups);

  /// Copies to the host what training changes, by the weights' names.
  Tensors weights();

  /// The model with its present weights, which this copies to the host.
  Model model();

  /// As Model::save, but it streams the weights from the devices. A .safetensors file gets only what training
  /// has changed, under the names of the exported module and in its layout. Adapters are merged.
  void save(const std::filesystem::path& file, const std::vector<std::string>& stages = {});

  /// Writes the adapters as PEFT's folder, with any other modules that are trained.
  void save_adapter(const std::filesystem::path& folder);

  /// After a first batch, throws the Refusal that those two would. An empty path is not checked.
  void check_saving(const std::filesystem::path& file, const std::filesystem::path& adapter_folder);

  /// Waits for nothing. It is empty until there is a plan.
  std::vector<StageStatistics> statistics() const;

  std::string plan() const;  ///< The stages and each device's memory, as tables.
  std::string page();    ///< The HTML of Observation::html, so far. It has a timeline only if that is set.
  std::string report();  ///< The plan, losses and measurements, as the JSON of `troupe train --report`.

 private:
  class Implementation;
  std::unique_ptr<Implementation> implementation_;
};

/// Fills in what stored files have recorded: the settings of the checkpoint that `training` resumes from, and
/// the precision of the options' saved plan. Change what is to differ afterwards, and make the Model with
/// `onnx`. Across ranks all call it, and get what rank 0 has read.
void recall_settings(OnnxOptions& onnx, PipelineOptions& options, TrainingOptions& training);

}  // namespace troupe
