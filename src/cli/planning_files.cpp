#include "cli/planning_files.h"

#include "base/errors.h"
#include "base/log.h"
#include "base/text.h"
#include "cli/settings.h"
#include "graph/onnx/onnx.h"
#include "pipeline/plan/tensor_map.h"
#include "pipeline/profile/node_statistics.h"
#include "pipeline/report/memory_profile.h"
#include "pipeline/report/profile_file.h"

namespace troupe::cli {
namespace {

std::map<graph::Origin, pipeline::NodeSizes> match_statistics(const PipelineFlags& flags,
                                                              const graph::Model& model) {
  const std::string& path = flags.planning.node_statistics;
  pipeline::NodeStatistics statistics =
      pipeline::read_node_statistics(path, graph::node_statistics_keys(model));
  const std::string summary =
      fmt::format("{} of {} in {} matched the model's nodes; its other {} keep their estimates",
                  statistics.matched_row_count, counted(statistics.row_count, "row"), quote(path),
                  model.nodes.size() - statistics.matched.size());
  if (statistics.matched.empty()) {
    log::warning("{}", summary);
  } else if (!flags.quiet) {
    fmt::print(stderr, "{}.\n", summary);
  }
  return std::move(statistics.matched);
}

}  // namespace

PlanningFiles::PlanningFiles(const PipelineFlags& flags, const graph::Model& model)
    : flags_(flags), model_(model) {
  const PlanningFlags& files = flags.planning;
  guidance_.serves_once = true;
  if (!files.plan.empty()) {
    saved_ = pipeline::read_plan(files.plan, model);
    guidance_.stages = saved_->plan.stages;
  }
  if (!files.profile.empty())
    guidance_.profile =
        std::make_shared<const pipeline::Profile>(pipeline::read_profile(files.profile, model));
  if (!files.node_statistics.empty()) guidance_.node_statistics = match_statistics(flags, model);
  if (!files.save_plan.empty()) plan_file_.emplace(files.save_plan);
  if (!files.memory_profile.empty()) memory_file_.emplace(files.memory_profile);
}

/// Those of the flags, or else the saved plan's.
std::vector<Device> PlanningFiles::given_devices() const {
  const DeviceFlags& flags = flags_.devices;
  if (!saved_ || !flags.list.empty() || !flags.file.empty()) return devices_of(flags);
  std::vector<Device> devices = saved_->plan.devices;
  for (Device& device : devices) {
    if (device.kind == DeviceKind::host && flags.threads > 0) device.threads = flags.threads;
  }
  return devices;
}

void PlanningFiles::check_saved_plan(bool trains) const {
  const std::string name = quote(flags_.planning.plan);
  const pipeline::Plan& plan = saved_->plan;
  if (saved_->trains() != trains)
    refuse("the plan {} is for {}; make one with `troupe plan` and {}--train", name,
           trains ? "inference" : "training", trains ? "" : "no ");
  if (const std::size_t count = given_devices().size(); count != plan.devices.size())
    refuse("the plan {} is for {}, not {}", name, counted(plan.devices.size(), "device"), count);
  if (flags_.micro_batches != 0 && flags_.micro_batches != saved_->micro_batches)
    refuse("the plan {} has {}; leave out --micro-batches", name,
           counted(saved_->micro_batches, "micro-batch", "micro-batches"));
  if (flags_.precision.value_or(saved_->precision) != saved_->precision)
    refuse("the plan {} is for the precision {}; leave out --precision", name, to_string(saved_->precision));
  for (const std::string& cut : flags_.cuts) {
    const auto starts_there = [&](const pipeline::Plan::Stage& stage) {
      return stage.first_node < std::ssize(model_.nodes) && model_.nodes[stage.first_node].name == cut;
    };
    if (std::ranges::none_of(plan.stages, starts_there))
      refuse("the plan {} has no cut at {}; leave out --cut", name, quote(cut));
  }
}

pipeline::Guidance PlanningFiles::guide(PipelineOptions& options) const {
  if (saved_) {
    check_saved_plan(false);
    options.devices = given_devices();
    options.micro_batches = saved_->micro_batches;
    options.precision = saved_->precision;
  }
  return guidance_;
}

void PlanningFiles::guide(pipeline::TrainingChoices& choices) const {
  choices.guidance = guidance_;
  if (!saved_) return;
  check_saved_plan(true);
  const pipeline::Plan& plan = saved_->plan;
  const auto* kind = std::get_if<std::string>(&choices.schedule);
  const bool same_schedule =
      kind != nullptr ? kind->empty() || lower_case(*kind) == plan.schedule.name
                      : std::get<pipeline::Schedule>(choices.schedule).actions == plan.schedule.actions;
  if (!same_schedule ||
      (choices.chunks != 0 && choices.chunks * plan.schedule.rank_count() != plan.stage_count()))
    refuse("the plan {} has a schedule of its own; leave out --schedule and --chunks",
           quote(flags_.planning.plan));
  if (std::ranges::any_of(plan.stages, [&](const pipeline::Plan::Stage& stage) {
        return choices.recomputation.value_or(stage.recomputation) != stage.recomputation;
      }))
    refuse("the plan {} says which stages recompute; leave out --recompute", quote(flags_.planning.plan));
  choices.devices = given_devices();
  choices.schedule = plan.schedule;
  choices.precision = saved_->precision;
}

void PlanningFiles::write(const pipeline::Objective& objective, const pipeline::TrainingPlan& plan) {
  write_plan({plan.fit.plan, static_cast<int>(plan.step.rows.size()), objective.precision()});
  if (!memory_file_) return;
  memory_file_->write(0, memory_profile(model_, plan.fit.plan, plan.state, *plan.step.itinerary));
  memory_file_->commit();
}

void PlanningFiles::write(const pipeline::Plan& plan, const pipeline::Route& route,
                          const pipeline::Deployment& deployment) {
  write_plan({plan, static_cast<int>(route.division.count()),
              saved_ ? saved_->precision : flags_.precision.value_or(Precision::model)});
  if (!memory_file_) return;
  memory_file_->write(0,
                      memory_profile(model_, plan, deployment.state, itinerary_of(route, deployment, plan)));
  memory_file_->commit();
}

void PlanningFiles::write_plan(pipeline::SavedPlan saved) {
  if (!plan_file_) return;
  std::vector<Device> given = given_devices();
  given.resize(saved.plan.devices.size());
  for (auto own = given.begin(); Device & device : saved.plan.devices) {
    device.capacity = own->capacity;
    device.threads = own++->threads;
  }
  plan_file_->write(0, to_json(saved, model_));
  plan_file_->commit();
}

}  // namespace troupe::cli
