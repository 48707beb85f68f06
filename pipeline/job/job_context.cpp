#include "pipeline/job/job_context.h"

#include "base/log.h"
#include "graph/onnx/onnx.h"
#include "memory/devices.h"
#include "model/composed_model.h"
#include "pipeline/compile/flow/gpu_models.h"
#include "pipeline/job/plan_advice.h"
#include "pipeline/job/stage_statistics.h"
#include "pipeline/plan/node_statistics.h"
#include "pipeline/plan/profile_file.h"
#include "pipeline/schedule/replicas.h"

namespace troupe::pipeline {
namespace {

using modeling::ModelDefinition;

modeling::FileGuard checked_files(modeling::FileGuard files, const Model& model,
                                  const PipelineOptions& options) {
  const PlanningFiles& planning = options.planning;
  files.reads_models(ModelDefinition::of(model).onnx_files).reads("list of devices", options.devices_file);
  for (const std::filesystem::path& path : ModelDefinition::of(model).weight_files)
    files.reads("weights", path);
  files.reads("plan", planning.plan)
      .reads("profile", planning.profile)
      .reads("node statistics", planning.node_statistics);
  files.writes("--save-plan", planning.save_plan).writes("--save-profile", planning.save_profile);
  files.writes("--node-stats", planning.save_node_statistics)
      .writes("--memory-profile", planning.memory_profile);
  files.writes_model("--annotate", planning.annotate).writes(options.observation).check();
  return files;
}

/// Gives each GPU with no cap the memory of that kind, which its entries share.
void assume_memory(const GpuModel& gpu, std::vector<Device>& devices) {
  if (std::ranges::count(devices, DeviceKind::cuda, &Device::kind) == 0)
    refuse("--gpu says what kind the GPUs are; list them too, as in --devices cuda:0-7");
  std::map<std::string, std::size_t> entries;
  for (const Device& device : devices) ++entries[to_string(device)];
  for (Device& device : devices) {
    if (device.kind == DeviceKind::cuda && !device.capacity)
      device.capacity =
          Bytes{(gpu.memory - memory::gpu_margin(gpu.memory)).count() / entries[to_string(device)]};
  }
}

}  // namespace

JobContext::JobContext(const Model& described, PipelineOptions given, const TrainingOptions* training,
                       modeling::FileGuard more)
    : model(compose(ModelDefinition::of(described), training != nullptr)),
      files(checked_files(std::move(more), described, given)),
      membership(Membership::Part::leader, *model, given, training),
      devices_file(given.devices_file, given.threads),
      planner_io(given.planning, *model),
      options(std::move(given)) {
  if (!(options.timeout.count() > 0)) refuse("the timeout must be above 0 seconds");
  if (options.micro_batches < 0) refuse("the number of micro-batches cannot be {}", options.micro_batches);
  std::set<std::string> wanted;
  std::erase_if(options.outputs, [&](const std::string& name) { return !wanted.insert(name).second; });
  if (training == nullptr) {
    model->check_support(options.outputs);
  } else if (!model->outputs.empty()) {
    model->check_support({training->output.empty() ? model->outputs.front() : training->output});
  }
  options.devices = listed_devices(options, membership.or_default(planner_io.saved_devices()));
  planner_io.settle(options, training != nullptr);
  if (options.replicas < 0) refuse("the number of replicas cannot be {}", options.replicas);
  if (options.replicas > 1 && !can_replicate(*model))
    refuse("a model with custom stages can have no replicas, since each stage is one object");
  if (!options.gpu.empty()) {
    if (planner_io.hints().profile) refuse("a profile has measured the devices, so leave out --gpu");
    const GpuModel& gpu = gpu_model(options.gpu);
    assume_memory(gpu, options.devices);
    planner_io.assume_gpus(gpu.speed(options.devices.size() > GpuModel::in_one_machine));
  }
  if (const auto* composed = dynamic_cast<const modeling::ComposedModel*>(model.get())) {
    const std::size_t count =
        options.devices.empty() ? memory::resolve_devices({}, true).size() : options.devices.size();
    check_replicas(count, std::max(options.replicas, 1));
    composed->check(count / std::max(options.replicas, 1), options.max_shapes, options.outputs);
  }
  const std::string& title = ModelDefinition::of(described).title;
  observation_files.emplace(options.observation, !title.empty()        ? title
                                                 : training != nullptr ? "Training"
                                                                       : "Serving");
}

PlanSummary JobContext::summary_of(const Report& report) const {
  PlanSummary summary{.micro_batches = static_cast<int>(report.micro_batches),
                      .devices = report.fit.needs(),
                      .seconds = report.fit.seconds,
                      .cache_tokens = report.generation ? report.generation->cache_tokens : 0,
                      .text = plan_table(report),
                      .notes = planner_io.notes()};
  if (!planner_io.hints().profile &&
      std::ranges::count(report.fit.plan.devices, DeviceKind::cuda, &Device::kind) > 0) {
    summary.text +=
        fmt::format("\nTimes are simulated from the published speeds of NVIDIA's {}, and are not measured.\n",
                    (options.gpu.empty() ? default_gpu() : gpu_model(options.gpu)).name);
  }
  for (int stage = 0; stage < report.fit.plan.stage_count(); ++stage)
    summary.first_nodes.push_back(first_node_of(stage, report.fit.plan, *model));
  return summary;
}

std::jthread JobContext::watch_devices(std::function<void(std::vector<Device>)> set_devices) {
  if (options.devices_file.empty()) return {};
  return std::jthread{[this, set_devices = std::move(set_devices)](const std::stop_token& stop) {
    try {
      while (!stop.stop_requested()) {
        std::this_thread::sleep_for(DevicesFile::settling_time);
        devices_file.look(set_devices);
      }
    } catch (const Error& error) {
      log::warning("the file of devices is no longer followed: {}", error.what());
    }
  }};
}

void follow_inference(const Model& model, const PipelineOptions& options,
                      FollowerSetup (*set_up)(const std::shared_ptr<const graph::Model>&,
                                              const PipelineOptions&, const PlannerHints&)) {
  const std::shared_ptr<const graph::Model> composed = compose(ModelDefinition::of(model), false);
  Membership{Membership::Part::follower, *composed, options, nullptr}.follow([&] {
    std::string notes;
    return set_up(composed, options, read_measurements(options.planning, *composed, notes));
  });
}

PipelineOptions without_ranks(PipelineOptions options) {
  options.ranks = nullptr;
  return options;
}

std::string write_profile(const JobContext& context, const std::function<Measurements()>& measure) {
  const PlanningFiles& paths = context.options.planning;
  const graph::Model& model = *context.model;
  std::optional<io::OutputFile> profile_file;
  std::optional<io::OutputFile> statistics_file;
  if (!paths.save_profile.empty()) profile_file.emplace(paths.save_profile);
  if (!paths.save_node_statistics.empty()) statistics_file.emplace(paths.save_node_statistics);
  const Measurements measured = measure();
  if (profile_file) profile_file->commit(to_json(measured.profile, model));
  if (statistics_file)
    statistics_file->commit(node_statistics_csv(measured.batch_sizes, graph::node_statistics_keys(model)));
  return profile_table(measured.profile, model);
}

}  // namespace troupe::pipeline
