#include <fmt/ranges.h>

#include "base/errors.h"
#include "cli/commands.h"
#include "cli/data.h"
#include "cli/imagined_job.h"
#include "cli/planning_files.h"
#include "cli/report_file.h"
#include "cli/settings.h"
#include "cli/training_summary.h"
#include "graph/onnx/onnx.h"
#include "memory/devices.h"
#include "pipeline/plan/flow/caches.h"
#include "pipeline/plan/remedies.h"
#include "pipeline/report/observation_files.h"

namespace troupe::cli {
namespace {

/// Inputs whose shapes the model fixes need not be given.
io::StoredTensors with_fixed_shapes(const graph::Model& model, io::StoredTensors inputs) {
  pipeline::supply_caches(model, inputs);
  for (const graph::ModelInput& input : model.inputs) {
    const auto is_fixed = [](const graph::ModelInput::Dimension& dimension) {
      return dimension.size.has_value();
    };
    if (!input.dimensions || !std::ranges::all_of(*input.dimensions, is_fixed)) continue;
    TensorType type{input.element};
    for (const auto& dimension : *input.dimensions) type.shape.push_back(*dimension.size);
    inputs.try_emplace(input.name, pipeline::shape_only(input.name, type));
  }
  return inputs;
}

/// Gives a Misfit from `plan` the changes that `remedies` finds for it.
template <class Plan, class Remedies>
pipeline::Report with_remedies(Plan plan, Remedies remedies) {
  try {
    return plan();
  } catch (const pipeline::Misfit& misfit) {
    const std::vector<std::string> found = remedies(misfit.closest());
    if (found.empty()) throw;
    refuse("{}\nIt would fit:\n  {}", misfit.what(), fmt::join(found, "\n  "));
  }
}

pipeline::Report plan_inference(const std::shared_ptr<const graph::Model>& model,
                                const io::StoredTensors& data, const PipelineFlags& flags,
                                PlanningFiles& files) {
  PipelineOptions options = options_of(flags);
  const pipeline::Guidance guidance = files.guide(options);
  options.devices = memory::resolve_devices(std::move(options.devices), false);
  const io::StoredTensors inputs = pipeline::suit_to_model(*model, data);
  pipeline::note_assumptions(*model, inputs);
  return with_remedies(
      [&] {
        const pipeline::ServingPlanner planner{model, options, inputs, guidance};
        files.write(planner.fit().plan, planner.latest_route(), *planner.deployment());
        return pipeline::Report{*model, planner.fit(), planner.deployment()->state, planner.latest_route()};
      },
      [&](const pipeline::Fit& closest) {
        return serving_remedies(model, options, inputs, guidance, closest);
      });
}

pipeline::Report plan_training(const std::shared_ptr<const graph::Model>& model,
                               const io::StoredTensors& data, const PipelineFlags& flags,
                               const TrainingFlags& training, PlanningFiles& files) {
  pipeline::Recipe recipe = recipe_of(flags, training);
  pipeline::TrainingChoices& choices = recipe.choices;
  files.guide(choices);
  choices.devices = memory::resolve_devices(std::move(choices.devices), false);
  // Annotations do not say which device holds a stage, so those that read them take one for each.
  if (!flags.planning.annotate.empty() && training.schedule.empty() && choices.chunks == 0)
    choices.chunks = 1;
  const ImaginedJob job{model, data, recipe, flags.data.empty()};
  return with_remedies(
      [&] {
        const pipeline::TrainingPlan plan =
            pipeline::plan_training(job.objective, job.examples, nullptr, job.choices);
        files.write(job.objective, plan);
        fmt::print("{}\n", describe_weights(job.objective, plan));
        return report_of(job.objective, plan);
      },
      [&](const pipeline::Fit& closest) {
        return training_remedies(job.objective, job.examples, job.choices, closest);
      });
}

void save_annotated(const graph::Model& model, const pipeline::Plan& plan, const std::string& path) {
  graph::StageAnnotation stages;
  for (graph::Origin node = 0; node < std::ssize(model.nodes); ++node)
    stages.stage_of_node.push_back(plan.stage_of(node));
  for (const Device& device : plan.devices) stages.devices.push_back(to_string(device));
  graph::save_onnx(model, path, [](graph::ParameterIndex /*parameter*/) { return nullptr; },
                   {.stages = std::move(stages)});
}

}  // namespace

void run_planning(const PipelineFlags& flags, const std::optional<TrainingFlags>& training) {
  files_of(flags, training ? &*training : nullptr).check();
  const auto model = load_model(flags, training ? &*training : nullptr);
  const Data data{*model, flags.data, flags, training ? training->labels : ""};
  ReportFile report_file{flags.report};
  pipeline::ObservationFiles observation_files{flags.observation, flags.model};
  PlanningFiles files{flags, *model};
  const std::string& annotated = flags.planning.annotate;
  if (!annotated.empty()) {
    model->check_weights();
    const io::OutputFile can_be_made{annotated};
  }
  data.explaining([&] {
    const io::StoredTensors inputs = with_fixed_shapes(*model, data.tensors());
    const pipeline::Report report = training ? plan_training(model, inputs, flags, *training, files)
                                             : plan_inference(model, inputs, flags, files);
    fmt::print("{}", plan_table(report));
    report_file.write(report);
    observation_files.write(report);
    if (!annotated.empty()) save_annotated(*model, report.fit.plan, annotated);
  });
}

}  // namespace troupe::cli
