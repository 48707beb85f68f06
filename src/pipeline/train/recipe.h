#pragma once

#include <filesystem>

#include "graph/onnx/onnx.h"
#include "pipeline/plan/training.h"
#include "troupe/observation.h"

namespace troupe::pipeline {

/// The learning rate over a job, as Hugging Face's schedules with warm-up define it.
struct LearningRate {
  enum class Decay : std::uint8_t { none, cosine };

  double peak = 1e-3;
  std::int64_t warmup_steps = 0;
  Decay decay = Decay::none;

  /// `step` counts from 0.
  double at(std::int64_t step, std::int64_t step_count) const;
};

struct CheckpointPolicy {
  std::filesystem::path folder;
  std::int64_t every = 0;  ///< Steps, or 0.
  int keep = 2;
  bool resumes = false;
  bool takes_new_data = false;  ///< Resumes on other data than the checkpoint's, from its start.
  double minutes = 10;          ///< The longest time without one.
};

/// Where the trained model goes. An empty path is nowhere.
struct ResultPolicy {
  /// Only a finished job replaces what is there.
  std::filesystem::path path;

  /// For work that neither `path` nor a checkpoint keeps. It replaces nothing.
  std::filesystem::path fallback;
};

/// "cross-entropy", "mse" or "output:NAME". Throws Refusal for anything else.
graph::Loss parse_loss(const std::string& name);
std::string name_of(const graph::Loss& loss);

/// PyTorch's.
inline double default_weight_decay(kernels::Update::Rule rule) {
  return rule == kernels::Update::Rule::adamw ? 0.01 : 0;
}

/// All that the user says about a training job.
struct Recipe {
  /// Its devices may be unresolved, and a batch size of 0 is 32 rows, or all if there are fewer.
  TrainingChoices choices{.batch_size = 0};
  std::vector<std::string> whole;
  std::chrono::duration<double> timeout = std::chrono::minutes{10};
  std::chrono::duration<double> slowdown_patience = std::chrono::seconds{10};

  /// By default cross-entropy for integer labels, and otherwise the mean squared error.
  std::optional<graph::Loss> loss;
  std::string output;  ///< The one that is compared with the labels; by default the first.
  std::optional<bool> shift_labels;
  std::optional<std::int64_t> class_axis;
  std::string labels = "labels";
  graph::TrainablePatterns trainable;
  std::vector<graph::PaddingChoice> padding;
  graph::LoadOptions loading;  ///< What the model was loaded with, for checkpoints to record.

  LearningRate learning_rate;
  std::optional<std::int64_t> steps;  ///< In all, resumed ones included. It overrides `epochs`.
  double epochs = 1;
  bool shuffle = true;
  std::uint64_t seed = 0;

  std::optional<CheckpointPolicy> checkpoints;
  ResultPolicy result;
  Observation observation;

  /// The loss for this data, with the defaults filled in.
  graph::Loss loss_for(const io::StoredTensors& data) const;
  std::int64_t batch_size_for(const Batch& data) const;

  /// Throws Refusal if the labels suggest another loss than the default that was left to stand.
  void check_loss_is_clear(const Examples& examples, const graph::Loss& chosen) const;
};

}  // namespace troupe::pipeline
