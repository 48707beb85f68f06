#pragma once

#include "pipeline/plan/training.h"
#include "pipeline/remote/follower_setup.h"
#include "troupe/model.h"
#include "troupe/pipeline_options.h"
#include "troupe/training_options.h"

namespace troupe::pipeline {

InputSignature signature_of(const Examples& examples);

/// All that a training plan is made from.
struct TrainingProblem {
  Examples examples;  ///< All of the data, or one batch.
  std::optional<Examples> evaluation;
  TrainingChoices choices;
  Objective objective;

  /// Of one batch.
  InputSignature signature() const;

  TrainingPlan plan() const { return plan_training(objective, examples, evaluated(), choices); }
  TrainingPlan lay_out(const Plan& plan) const {
    return lay_out_training(objective, examples, evaluated(), choices, plan);
  }

 private:
  const Examples* evaluated() const { return evaluation ? &*evaluation : nullptr; }
};

/// All that the user says about a training job.
struct TrainingConfig {
  TrainingConfig() = default;

  /// Throws Refusal for options that contradict each other or are out of range.
  TrainingConfig(PipelineOptions pipeline_options, TrainingOptions training_options,
                 OnnxOptions onnx_options = {});

  /// The loss for this data, with the defaults filled in.
  graph::Loss loss_for(const io::StoredTensors& data) const;
  Examples examples_of(const graph::Model& model, const io::StoredTensors& data,
                       const graph::Loss& loss) const;

  /// Throws Refusal if the labels suggest another loss than the default that was left to stand.
  void check_loss_is_clear(const Examples& examples, const graph::Loss& chosen) const;

  /// A batch size of 0 is the default.
  TrainingProblem problem_for(const std::shared_ptr<const graph::Model>& model, Examples examples,
                              const graph::Loss& loss, std::int64_t batch_size) const;

  PipelineOptions pipeline;
  TrainingOptions training;
  OnnxOptions onnx;  ///< What the model was loaded with, for checkpoints to record.
  TrainingChoices
      choices;  ///< What those fix of the plan, but for the batch size. Devices may be unresolved.
};

FollowerSetup training_follower(const std::shared_ptr<const graph::Model>& model, TrainingConfig config);

}  // namespace troupe::pipeline
