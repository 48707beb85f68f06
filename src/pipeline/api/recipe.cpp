#include "pipeline/api/recipe.h"

#include <cmath>

#include "base/errors.h"
#include "pipeline/schedule/csv.h"

namespace troupe::api {
namespace {

pipeline::Optimizer optimizer_of(const TrainingOptions& training) {
  using Rule = kernels::Update::Rule;
  const bool adamw = training.optimizer == TrainingOptions::Optimizer::adamw;
  if (adamw && training.momentum != 0) refuse("momentum is SGD's, but the optimizer is AdamW");
  const Rule rule = adamw ? Rule::adamw : Rule::sgd;
  const double weight_decay = training.weight_decay.value_or(pipeline::default_weight_decay(rule));
  for (const double number : {weight_decay, training.momentum}) {
    if (!std::isfinite(number) || number < 0) refuse("weight decay and momentum cannot be {}", number);
  }
  if (!(training.clip_norm.value_or(1) > 0)) refuse("the norm to clip to cannot be {}", *training.clip_norm);
  return {{rule, weight_decay, training.momentum}, training.clip_norm};
}

std::optional<graph::Loss> loss_of(const TrainingOptions& training) {
  using Kind = graph::Loss::Kind;
  switch (training.loss) {
    case TrainingOptions::Loss::cross_entropy: return graph::Loss{Kind::cross_entropy};
    case TrainingOptions::Loss::mean_squared_error: return graph::Loss{Kind::mean_squared_error};
    case TrainingOptions::Loss::output: return graph::Loss{Kind::model_output, training.output};
    default: return std::nullopt;
  }
}

std::optional<pipeline::Recomputation> recomputation_of(TrainingOptions::Recompute recompute) {
  switch (recompute) {
    case TrainingOptions::Recompute::none: return pipeline::Recomputation::none;
    case TrainingOptions::Recompute::cheap: return pipeline::Recomputation::cheap;
    case TrainingOptions::Recompute::all: return pipeline::Recomputation::all;
    default: return std::nullopt;
  }
}

}  // namespace

pipeline::Recipe recipe_of(const PipelineOptions& options, const TrainingOptions& training) {
  if (!(options.timeout.count() > 0)) refuse("the timeout must be above 0 seconds");
  if (options.micro_batches < 0) refuse("the number of micro-batches cannot be {}", options.micro_batches);
  if (!options.outputs.empty())
    refuse("a trainer computes only what its loss reads; name that in the training options");
  // Member by member: GCC 12 destroys a nested initializer twice if a later one throws.
  pipeline::Recipe recipe;
  recipe.choices.devices = options.devices;
  recipe.choices.micro_batches = options.micro_batches;
  recipe.choices.cuts = options.cuts;
  recipe.choices.schedule = training.schedule;
  recipe.choices.recomputation = recomputation_of(training.recompute);
  recipe.choices.optimizer = optimizer_of(training);
  recipe.choices.precision = options.precision;
  recipe.whole = options.whole;
  recipe.timeout = options.timeout;
  recipe.slowdown_patience = options.slowdown_patience;
  recipe.loss = loss_of(training);
  recipe.output = training.output;
  if (training.shift_labels || training.allow_unshifted_labels) recipe.shift_labels = training.shift_labels;
  recipe.class_axis = training.class_axis;
  recipe.labels = training.labels;
  recipe.trainable = {training.trainable, training.freeze};
  recipe.learning_rate.peak = training.learning_rate;
  recipe.seed = training.seed;
  recipe.observation = options.observation;
  if (!training.schedule_csv.empty())
    recipe.choices.schedule = pipeline::parse_schedule_csv(training.schedule_csv, "custom");
  return recipe;
}

}  // namespace troupe::api
