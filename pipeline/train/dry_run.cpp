// A training job that is only planned or measured, so that its data may lack the labels.

#include "graph/class_axis.h"
#include "graph/operations.h"
#include "memory/devices.h"
#include "pipeline/job/job_context.h"
#include "pipeline/job/job_data.h"
#include "pipeline/job/plan_advice.h"
#include "pipeline/observe/training_report.h"
#include "pipeline/plan/fit_suggestions.h"
#include "pipeline/plan/replicated_training.h"
#include "pipeline/schedule/csv.h"
#include "pipeline/train/training_config.h"
#include "pipeline/train/trimming.h"
#include "troupe/planning.h"

namespace troupe {
namespace pipeline {
namespace {

/// Zeros, in the shape that the loss would want for these inputs.
io::StoredTensor stand_in_labels(const graph::Model& model, const io::StoredTensors& offered,
                                 const TrainingConfig& config, const graph::Loss& loss) {
  const io::StoredTensors inputs = suit_to_model(model, offered);
  const Batch batch = find_batch(model, inputs, config.pipeline.whole);
  graph::Binding binding = bind_rows(inputs, batch, batch.fixed_rows.value_or(batch.rows));
  if (!loss.output.empty()) binding.outputs = {loss.output};
  graph::Builder builder{model.lower(binding)};
  const graph::Value output{builder, builder.graph().outputs.at(0).node};
  TensorType type = output.type();
  if (output.rank() > 0) type.shape[0] = batch.rows;
  if (loss.kind == graph::Loss::Kind::cross_entropy && output.rank() > 0) {
    Axes inner = graph::all_axes(output);
    inner.erase(inner.begin());
    const std::int64_t axis =
        loss.class_axis ? *loss.class_axis : graph::feature_axis(output, inner).value_or(-1);
    type.element = ElementType::int64;
    type.shape.erase(type.shape.begin() + normalize_axis(axis, output.rank()));
  }
  io::StoredTensor labels = shape_only(config.training.labels, type);
  labels.read = [](std::size_t /*offset*/, std::span<std::byte> part) {
    std::ranges::fill(part, std::byte{});
  };
  return labels;
}

struct DryRun {
  DryRun(const Model& model, const Dataset& dataset, const PipelineOptions& options,
         const TrainingOptions& training)
      : context(model, without_ranks(options), &training,
                modeling::FileGuard{}.reads(dataset).reads(
                    "schedule", names_schedule_file(training.schedule) ? training.schedule : "")),
        config(context.options, training),
        data(*context.model, dataset, training.labels),
        is_one_batch(dataset.files.empty() && dataset.tensors.empty()) {
    context.planner_io.settle(config.choices);
  }

  TrainingProblem problem(bool devices_must_exist) {
    config.choices.devices = memory::resolve_devices(std::move(config.choices.devices), devices_must_exist);
    io::StoredTensors tensors = data.tensors();
    const graph::Loss loss = config.loss_for(tensors);
    if (!tensors.contains(config.training.labels) && loss.kind != graph::Loss::Kind::model_output)
      tensors.emplace(config.training.labels, stand_in_labels(*context.model, tensors, config, loss));
    Examples examples = config.examples_of(*context.model, tensors, loss);
    const bool takes_all = is_one_batch && config.training.batch_size == 0 && !examples.batch.fixed_rows;
    const std::int64_t rows = takes_all ? examples.batch.rows : config.training.batch_size;
    TrainingProblem given = config.problem_for(context.model, std::move(examples), loss, rows);
    if (!config.training.trim.empty())  // Refuses what training would.
      std::ignore = Trimmer{given.objective, given.examples, config.training.trim};
    return given;
  }

  PlanSummary plan() {
    data.add_fixed_shapes(*context.model);
    const TrainingProblem given = problem(false);
    std::string description;
    PlanSummary summary = plan_with_advice(
        context,
        [&] {
          const TrainingPlan chosen = given.plan();
          context.planner_io.write(context.options, given.objective, chosen);
          description = describe_training(given.objective, chosen);
          return report_of(given.objective, chosen);
        },
        {[&](const Fit& closest) {
           return training_suggestions(given.objective, given.examples, given.choices, closest);
         },
         [&](int replicas) {
           TrainingChoices choices = given.choices;
           choices.replicas = replicas;
           return estimate_replicas(given.objective, given.examples, choices);
         }});
    summary.text.insert(0, description + '\n');
    return summary;
  }

  Measurements measure() {
    const TrainingProblem given = problem(true);
    return profile_training(context.model, given.objective, given.examples, given.choices);
  }

  JobContext context;
  TrainingConfig config;
  JobData data;
  bool is_one_batch;
};

}  // namespace
}  // namespace pipeline

PlanSummary make_plan(const Model& model, const Dataset& data, const PipelineOptions& options,
                      const TrainingOptions& training) {
  pipeline::DryRun run{model, data, options, training};
  return run.data.explaining([&] { return run.plan(); });
}

std::string make_profile(const Model& model, const Dataset& data, const PipelineOptions& options,
                         const TrainingOptions& training) {
  pipeline::DryRun run{model, data, options, training};
  return write_profile(run.context, [&] { return run.data.explaining([&] { return run.measure(); }); });
}

}  // namespace troupe
