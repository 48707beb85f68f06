#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "troupe/error.h"
#include "troupe/model.h"
#include "troupe/pipeline_options.h"
#include "troupe/statistics.h"

namespace troupe {

/// Losses and optimizers are PyTorch's, with its defaults.
struct TrainingOptions {
  enum class Loss : std::uint8_t {
    by_labels,  ///< Cross-entropy for integer labels, else the mean squared error; refuses floats of 0 and 1.
    cross_entropy,
    mean_squared_error,
    output,  ///< The mean of the output itself, so that a stage can compute any loss.
  };
  enum class Optimizer : std::uint8_t { adamw, sgd };
  enum class Recompute : std::uint8_t {
    as_needed,  ///< Only on devices that lack room.
    none,
    cheap,  ///< Activation functions, norms and whatever else takes no matrix product.
    all,    ///< A stage keeps only its inputs.
  };

  Loss loss = Loss::by_labels;
  std::string output;             ///< The tensor that the loss reads; by default the model's first output.
  std::string labels = "labels";  ///< Their name in a batch.
  bool shift_labels = false;      ///< Scores position t against label t + 1.

  Optimizer optimizer = Optimizer::adamw;
  double learning_rate = 1e-3;
  std::function<double(std::int64_t step)> learning_rate_factor;
  std::optional<double> weight_decay;
  double momentum = 0;  ///< Of SGD.
  std::optional<double> clip_norm;

  /// Globs over weights, and the stages and nodes that read them.
  std::vector<std::string> trainable;
  std::vector<std::string> freeze;

  std::string schedule;  ///< A kind, such as "1f1b" or "zb-v". By default the planner chooses.
  std::string
      schedule_csv;  ///< The user's own in its place: a line of actions such as 0F0,0B0 for each device.
  Recompute recompute = Recompute::as_needed;
  std::uint64_t seed = 0;  ///< Of dropout.

  /// Class labels that equal an input are refused, unless `shift_labels` is set or this says that they are
  /// meant.
  bool allow_unshifted_labels = false;

  /// Where cross-entropy finds the classes, if not where the graph puts them.
  std::optional<std::int64_t> class_axis;
};

/// Trains a model as a pipeline. One thread uses it at a time.
///
/// It plans for the first batch, whose shapes all others must have. A batch with a NaN, or an id or label out
/// of range, is refused by row before its step. That changes nothing, and the next batch may follow. After a
/// step has failed, every later one does.
class Trainer {
 public:
  /// Gives the batch for a step, counted from 0, or nothing to stop.
  using Source = std::function<std::optional<Tensors>(std::int64_t step)>;
  using Listener = std::function<void(std::int64_t step, double loss)>;

  /// Throws Refusal, naming the stage, for wrong wiring, types or shapes.
  explicit Trainer(const Model& model, const PipelineOptions& options = {}, TrainingOptions training = {});
  ~Trainer();

  /// As Pipeline::follow, while rank 0 has a Trainer of the same arguments.
  static void follow(const Model& model, const PipelineOptions& options,
                     const TrainingOptions& training = {});

  Trainer(Trainer&&) noexcept;
  Trainer& operator=(Trainer&&) noexcept;

  /// Plans and loads the devices, which the first step would otherwise do. Only the batch's shapes count.
  /// Throws Refusal if nothing fits.
  void prepare(const Tensors& batch);

  /// Takes one step on the model's inputs and the labels, and gives the loss before it.
  double step(const Tensors& batch);

  /// Takes steps until the source ends. Each starts before the one ahead is reported, so no device idles.
  void run(const Source& source, const Listener& listener = {});

  /// Moves to these devices before the next step. Throws Refusal, and the plan stays, if that cannot be done.
  void set_devices(std::vector<Device> devices);

  /// The model with its present weights, which this copies to the host.
  Model model();

  /// As Model::save, but it streams the weights from the devices.
  void save(const std::filesystem::path& onnx_file, const std::vector<std::string>& stages = {});

  /// Waits for nothing. It is empty until there is a plan.
  std::vector<StageStatistics> statistics() const;

  std::string plan() const;  ///< The stages and each device's memory, as tables.
  std::string report();      ///< The plan, losses and measurements, as the JSON of `troupe train --report`.

 private:
  class Implementation;
  std::unique_ptr<Implementation> implementation_;
};

}  // namespace troupe
