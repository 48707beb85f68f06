#include "pipeline/train/training_config.h"

#include "base/elements.h"
#include "base/errors.h"
#include "base/lists.h"
#include "pipeline/schedule/csv.h"
#include "pipeline/train/optimizer_settings.h"

namespace troupe::pipeline {
namespace {

std::optional<Recomputation> recomputation_of(TrainingOptions::Recompute recompute) {
  switch (recompute) {
    case TrainingOptions::Recompute::none: return Recomputation::none;
    case TrainingOptions::Recompute::cheap: return Recomputation::cheap;
    case TrainingOptions::Recompute::all: return Recomputation::all;
    default: return std::nullopt;
  }
}

void check_counts(const TrainingOptions& training) {
  const auto require = [](bool holds, std::string_view name, auto value) {
    if (!holds) refuse("`{}` cannot be {}", name, value);
  };
  require(training.batch_size >= 0, "batch_size", training.batch_size);
  require(training.steps.value_or(0) >= 0, "steps", training.steps.value_or(0));
  require(training.epochs > 0 && training.epochs <= 1e9, "epochs", training.epochs);
  require(training.warmup_steps >= 0, "warmup_steps", training.warmup_steps);
  require(training.label_smoothing >= 0 && training.label_smoothing <= 1, "label_smoothing",
          training.label_smoothing);
  require(training.chunks >= 0, "chunks", training.chunks);
  require(training.checkpoints.every >= 0, "checkpoints.every", training.checkpoints.every);
  require(training.checkpoints.minutes > 0, "checkpoints.minutes", training.checkpoints.minutes);
  if (training.checkpoints.resume && training.checkpoints.folder.empty())
    refuse("there is no folder of checkpoints to resume from");
  if (training.checkpoints.keep_best && training.checkpoints.folder.empty())
    refuse("there is no folder to keep the best checkpoint in");
}

std::int64_t default_batch_size(const Batch& data, int micro_batches) {
  const std::int64_t unit = data.fixed_rows.value_or(1);
  const std::int64_t units =
      data.fixed_rows && micro_batches > 0 ? micro_batches : std::min<std::int64_t>(32, data.rows) / unit;
  return unit * std::max<std::int64_t>(units, 1);
}

}  // namespace

InputSignature signature_of(const Examples& examples) {
  InputSignature signature;
  for (const auto& [name, tensor] : examples.tensors) {
    signature.types[name] = tensor.type;
    if (!examples.batch.has(name)) signature.values[name] = io::load(tensor);
  }
  return signature;
}

InputSignature TrainingProblem::signature() const {
  InputSignature result = signature_of(examples);
  for (const std::string& name : examples.batch.inputs) result.types.at(name).shape[0] = choices.batch_size;
  return result;
}

TrainingConfig::TrainingConfig(PipelineOptions pipeline_options, TrainingOptions training_options,
                               OnnxOptions onnx_options)
    : pipeline(std::move(pipeline_options)),
      training(std::move(training_options)),
      onnx(std::move(onnx_options)) {
  if (!pipeline.outputs.empty())
    refuse("a trainer computes only what its loss reads; name that in the training options");
  check_counts(training);
  choices.devices = pipeline.devices;
  choices.micro_batches = pipeline.micro_batches;
  choices.cuts = pipeline.cuts;
  choices.replicas = std::max(pipeline.replicas, 1);
  choices.schedule = training.schedule;
  if (names_schedule_file(training.schedule)) choices.schedule = read_schedule_csv(training.schedule);
  if (!training.schedule_csv.empty()) choices.schedule = parse_schedule_csv(training.schedule_csv, "custom");
  choices.chunks = training.chunks;
  choices.recomputation = recomputation_of(training.recompute);
  choices.optimizer = optimizer_of(training, pipeline.precision);
  choices.precision = pipeline.precision;
}

graph::Loss TrainingConfig::loss_for(const io::StoredTensors& data) const {
  using Kind = graph::Loss::Kind;
  using Asked = TrainingOptions::Loss;
  const auto labels = data.find(training.labels);
  const bool has_numbers = labels != data.end() && is_floating(labels->second.type.element);
  const bool is_squared =
      training.loss == Asked::mean_squared_error || (training.loss == Asked::by_labels && has_numbers);
  const Kind kind = training.loss == Asked::output                 ? Kind::model_output
                    : training.loss == Asked::binary_cross_entropy ? Kind::binary_cross_entropy
                    : is_squared                                   ? Kind::mean_squared_error
                                                                   : Kind::cross_entropy;
  if (training.class_axis && kind != Kind::cross_entropy) refuse("only cross-entropy has a class axis");
  if (training.label_smoothing > 0 && kind != Kind::cross_entropy)
    refuse("only the labels of cross-entropy can be smoothed");
  return {kind, training.output, training.shift_labels, training.class_axis, training.label_smoothing};
}

Examples TrainingConfig::examples_of(const graph::Model& model, const io::StoredTensors& data,
                                     const graph::Loss& loss) const {
  return Examples::of(model, data, training.labels, loss, pipeline.whole);
}

void TrainingConfig::check_loss_is_clear(const Examples& examples, const graph::Loss& chosen) const {
  if (chosen.kind == graph::Loss::Kind::cross_entropy && !training.shift_labels &&
      !training.allow_unshifted_labels)
    check_labels_differ_from_inputs(examples);
  if (training.loss == TrainingOptions::Loss::by_labels && largest_binary_label(examples) == 1) {
    refuse(
        "the labels, {}, are floats that are all 0 or 1, so they may be classes and not targets for the mean "
        "squared error; say which loss is meant with --loss bce or mse (`loss` in TrainingOptions), or give "
        "class "
        "numbers as integers",
        examples.labels()->origin);
  }
}

TrainingProblem TrainingConfig::problem_for(const std::shared_ptr<const graph::Model>& model,
                                            Examples examples, const graph::Loss& loss,
                                            std::int64_t batch_size) const {
  TrainingChoices settled = choices;
  settled.batch_size =
      batch_size > 0 ? batch_size : default_batch_size(examples.batch, choices.micro_batches);
  Objective objective{model,
                      loss,
                      {training.trainable, training.freeze,
                       transformed(training.groups, &ParameterGroup::patterns), training.no_decay},
                      examples,
                      settled.batch_size,
                      training.padding_rows,
                      pipeline.observation,
                      choices.precision};
  settled.optimizer.groups = objective.groups();
  settled.optimizer.group_count = 2 * static_cast<int>(1 + training.groups.size());
  // A model that fixes its rows takes more only as micro-batches, which some losses rule out.
  const std::optional<std::int64_t> fixed_rows = examples.batch.fixed_rows;
  if (batch_size == 0 && fixed_rows && choices.micro_batches == 0 &&
      !objective.step_loss()->obstacle().empty())
    settled.batch_size = *fixed_rows;
  return {std::move(examples), std::nullopt, std::move(settled), std::move(objective)};
}

FollowerSetup training_follower(const std::shared_ptr<const graph::Model>& model, TrainingConfig config) {
  config.training.labels = graph::labels_input;  // Rank 0 has found them already.
  const auto compile = [model, config](const CompileRequest& request, const Plan& plan) {
    TrainingConfig own = config;
    own.choices.devices = plan.devices;
    own.choices.precision = request.precision;
    own.choices.optimizer.scales_loss = request.precision == Precision::fp16;
    const io::StoredTensors inputs = request.inputs.stand_ins();
    const graph::Loss loss = own.loss_for(inputs);
    TrainingProblem problem =
        own.problem_for(model, own.examples_of(*model, inputs, loss), loss, request.count);
    if (request.evaluation)
      problem.evaluation = own.examples_of(*model, request.evaluation->stand_ins(), loss);
    return problem.lay_out(plan).programs;
  };
  return {model, config.pipeline.observation, compile};
}

}  // namespace troupe::pipeline
