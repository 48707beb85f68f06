#include "pipeline/job/planner_io.h"

#include "base/errors.h"
#include "base/log.h"
#include "base/text.h"
#include "graph/onnx/onnx.h"
#include "pipeline/compile/layout/replicas.h"
#include "pipeline/observe/memory_profile.h"
#include "pipeline/plan/node_statistics.h"
#include "pipeline/plan/profile_file.h"
#include "pipeline/plan/tensor_map.h"

namespace troupe::pipeline {
namespace {

void save_annotated(const graph::Model& model, const Plan& whole, const std::filesystem::path& path) {
  graph::StageAnnotation stages;
  const Plan plan = replicas_of(whole).front().plan;
  for (graph::Origin node = 0; node < std::ssize(model.nodes); ++node)
    stages.stage_of_node.push_back(plan.stage_of(node));
  for (const Device& device : plan.devices) stages.devices.push_back(to_string(device));
  graph::save_onnx(model, path, [](graph::ParameterIndex /*parameter*/) { return nullptr; },
                   {.stages = std::move(stages)});
}

}  // namespace

PlannerHints read_measurements(const PlanningFiles& files, const graph::Model& model, std::string& notes) {
  PlannerHints hints;
  if (!files.profile.empty())
    hints.profile = std::make_shared<const Profile>(read_profile(files.profile, model));
  if (files.node_statistics.empty()) return hints;
  NodeStatistics statistics = read_node_statistics(files.node_statistics, graph::node_statistics_keys(model));
  notes = fmt::format("{} of {} in {} matched the model's nodes; its other {} keep their estimates",
                      statistics.matched_row_count, counted(statistics.row_count, "row"),
                      quote(files.node_statistics.string()), model.nodes.size() - statistics.matched.size());
  hints.node_statistics = std::move(statistics.matched);
  return hints;
}

PlannerIo::PlannerIo(PlanningFiles files, const graph::Model& model)
    : files_(std::move(files)), model_(model), hints_(read_measurements(files_, model, notes_)) {
  if (!notes_.empty() && hints_.node_statistics.empty()) log::warning("{}", std::exchange(notes_, {}));
  if (!notes_.empty()) notes_ += ".\n";
  if (!files_.plan.empty()) {
    saved_ = read_plan(files_.plan, model);
    hints_.stages = saved_->plan.stages;
  }
  if (!files_.save_plan.empty()) plan_file_.emplace(files_.save_plan);
  if (!files_.memory_profile.empty()) memory_file_.emplace(files_.memory_profile);
  if (!files_.annotate.empty()) {
    model.check_weights();
    const io::OutputFile can_be_made{files_.annotate};
  }
}

void PlannerIo::settle(PipelineOptions& options, bool trains) const {
  if (!saved_) return;
  const std::string name = quote(files_.plan.string());
  const Plan& plan = saved_->plan;
  if (saved_->trains() != trains)
    refuse("the plan {} is for {}; make one with `troupe plan` and {}--train", name,
           trains ? "inference" : "training", trains ? "" : "no ");
  if (options.devices.size() != plan.devices.size())
    refuse("the plan {} is for {}, not {}", name, counted(plan.devices.size(), "device"),
           options.devices.size());
  if (options.replicas != 0 && options.replicas != plan.replica_count())
    refuse("the plan {} has {}; leave out --replicas", name, counted(plan.replica_count(), "replica"));
  options.replicas = plan.replica_count();
  if (options.micro_batches != 0 && options.micro_batches != saved_->micro_batches)
    refuse("the plan {} has {}; leave out --micro-batches", name,
           counted(saved_->micro_batches, "micro-batch", "micro-batches"));
  if (options.precision != saved_->precision)
    refuse("the plan {} is for the precision {}; leave out --precision, or give that one", name,
           to_string(saved_->precision));
  for (const std::string& cut : options.cuts) {
    const auto starts_there = [&](const Plan::Stage& stage) {
      if (stage.first_node == std::ssize(model_.nodes)) return false;
      const graph::ModelNode& node = model_.nodes[stage.first_node];
      return node.name == cut || (node.module_path + '.').starts_with(cut + '.');
    };
    if (std::ranges::none_of(plan.stages, starts_there))
      refuse("the plan {} has no cut at {}; leave out --cut", name, quote(cut));
  }
  options.micro_batches = saved_->micro_batches;
}

void PlannerIo::settle(TrainingChoices& choices) const {
  choices.hints = hints_;
  const auto* kind = std::get_if<std::string>(&choices.schedule);
  // Annotations do not say which device holds a stage, so those that read them take one for each.
  if (!saved_ && !files_.annotate.empty() && kind != nullptr && kind->empty() && choices.chunks == 0)
    choices.chunks = 1;
  if (!saved_) return;
  const std::string name = quote(files_.plan.string());
  const Plan& plan = saved_->plan;
  const bool same_schedule = kind != nullptr
                                 ? kind->empty() || lower_case(*kind) == plan.schedule.name
                                 : std::get<Schedule>(choices.schedule).actions == plan.schedule.actions;
  if (!same_schedule ||
      (choices.chunks != 0 && choices.chunks * plan.schedule.rank_count() != plan.stage_count()))
    refuse("the plan {} has a schedule of its own; leave out --schedule and --chunks", name);
  if (std::ranges::any_of(plan.stages, [&](const Plan::Stage& stage) {
        return choices.recomputation.value_or(stage.recomputation) != stage.recomputation;
      }))
    refuse("the plan {} says which stages recompute; leave out --recompute", name);
  choices.schedule = plan.schedule;
}

void PlannerIo::write(const PipelineOptions& options, const Objective& objective, const TrainingPlan& plan) {
  if (memory_file_)
    memory_file_->commit(memory_profile(model_, plan.fit.plan, plan.state, *plan.step.global_order));
  write_plan({plan.fit.plan, static_cast<int>(plan.step.rows.size()), objective.precision()},
             options.devices);
}

void PlannerIo::write(const PipelineOptions& options, const Plan& plan, const Executable& executable,
                      const Deployment& deployment) {
  if (memory_file_)
    memory_file_->commit(
        memory_profile(model_, plan, deployment.state, global_order_of(executable, deployment, plan)));
  write_plan({plan, static_cast<int>(executable.batch_split.count()), options.precision}, options.devices);
}

/// Only the first plan is written.
void PlannerIo::write_plan(SavedPlan saved, std::vector<Device> given) {
  if (!files_.annotate.empty()) save_annotated(model_, saved.plan, std::exchange(files_.annotate, {}));
  given.resize(saved.plan.devices.size());
  for (auto own = given.begin(); Device & device : saved.plan.devices) {
    device.capacity = own->capacity;
    device.threads = own++->threads;
  }
  if (plan_file_) plan_file_->commit(to_json(saved, model_));
  plan_file_.reset();
  memory_file_.reset();
}

}  // namespace troupe::pipeline
