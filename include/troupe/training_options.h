#pragma once

#include <array>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace troupe {

/// A checkpoint holds the weights, the optimizer's state and the place in the data, so a job that resumes
/// from one, on any devices, goes on as if it had never stopped.
struct CheckpointOptions {
  std::filesystem::path folder;  ///< If it is empty, there are none.
  std::int64_t every = 0;        ///< Steps between them, or 0.
  double minutes = 10;           ///< The longest time between them.
  int keep = 2;

  /// Goes on from the latest, if there is one. Otherwise a folder that holds any is refused.
  bool resume = false;

  /// Lets Trainer::fit resume on other data than the checkpoint's, from its start.
  bool new_data = false;

  /// Also keeps, in the subfolder "best", the one whose evaluation has had the lowest loss.
  bool keep_best = false;
};

/// An embedding's `padding_idx`, where the file does not show it.
struct PaddingRow {
  std::string pattern;
  std::optional<std::int64_t> row;
};

/// Other numbers for the optimizer, for some of the weights. What is left out is the job's.
struct ParameterGroup {
  std::vector<std::string> patterns;  ///< As TrainingOptions::trainable.
  std::optional<double> learning_rate;
  std::optional<double> weight_decay;
  std::optional<double> momentum;
  std::optional<std::array<double, 2>> betas;
  std::optional<double> epsilon;
};

/// Losses and optimizers are PyTorch's, with its defaults.
struct TrainingOptions {
  enum class Loss : std::uint8_t {
    by_labels,  ///< Cross-entropy for integer labels, else the mean squared error; refuses floats of 0 and 1.
    cross_entropy,
    mean_squared_error,
    output,                ///< The mean of the output itself, so that a stage can compute any loss.
    binary_cross_entropy,  ///< Of logits.
  };
  enum class Optimizer : std::uint8_t { adamw, sgd, adam, nesterov };
  enum class Decay : std::uint8_t { none, cosine, linear };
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

  std::string schedule;  ///< A kind, such as "1f1b", or a CSV file. By default the planner chooses.
  std::string
      schedule_csv;  ///< The user's own in its place: a line of actions such as 0F0,0B0 for each device.
  Recompute recompute = Recompute::as_needed;
  std::uint64_t seed = 0;  ///< Of dropout and shuffling.

  /// Class labels that equal an input are refused, unless `shift_labels` is set or this says that they are
  /// meant.
  bool allow_unshifted_labels = false;

  /// Where cross-entropy finds the classes, if not where the graph puts them.
  std::optional<std::int64_t> class_axis;

  std::vector<PaddingRow> padding_rows;
  int chunks = 0;  ///< Stages on each device, for the kinds of schedule that take any number.

  /// The rate rises from 0 over these, and may then decay to 0 at the last step, as in `transformers`.
  std::int64_t warmup_steps = 0;
  Decay learning_rate_decay = Decay::none;

  // How Trainer::fit goes through its data.
  std::int64_t batch_size = 0;        ///< By default 32 rows, or all if there are fewer.
  std::optional<std::int64_t> steps;  ///< In all, resumed ones included. It overrides `epochs`.
  double epochs = 1;
  bool shuffle = true;
  std::string trim;  ///< A padding mask among the inputs, by which each batch is cut to its longest row.

  CheckpointOptions checkpoints;

  double label_smoothing = 0;  ///< Of cross-entropy.
  std::array<double, 2> betas{0.9, 0.999};
  double epsilon = 1e-8;
  std::vector<std::string> no_decay;   ///< Globs over the weights that get no weight decay, in any group.
  std::vector<ParameterGroup> groups;  ///< A weight belongs to the first that matches it.
};

}  // namespace troupe
