// Whatever a file holds, it is refused, or it is a plan or a profile that the planner can use.

#include "fuzz.h"
#include "graph/onnx/onnx.h"
#include "models/tiny_models.h"
#include "pipeline/plan/plan_file.h"
#include "pipeline/plan/profile_file.h"
#include "pipeline/plan/serving.h"
#include "pipeline/plan/training.h"

namespace troupe::pipeline {
namespace {

struct FuzzedJob {
  static std::shared_ptr<const graph::Model> load() {
    const fuzz::MemoryFile file{""};
    return graph::load_onnx(test::tiny_mlp().save(file.path()));
  }

  std::shared_ptr<const graph::Model> model = load();
  io::StoredTensors data{{"x", io::stored(test::random_floats({4, 8}, 1))},
                         {"labels", io::stored(test::random_integers({4}, 2, 4))}};
  graph::Loss loss{graph::Loss::Kind::cross_entropy};
  Examples examples = Examples::of(*model, data, "labels", loss, {});
  Objective objective{model, loss, {}, examples, examples.batch.rows};

  void serve(std::vector<Device> devices, int micro_batches, const PlannerHints& hints) const {
    const ServingPlanner planner{model,
                                 {.devices = std::move(devices), .micro_batches = micro_batches},
                                 suit_to_model(*model, data),
                                 hints};
  }
};

std::vector<Device> resolved(std::vector<Device> devices) {
  for (Device& device : devices) {
    device.capacity = device.capacity.value_or(1_GiB);
    device.threads = std::max(device.threads, 1);
  }
  return devices;
}

void use_plan(const FuzzedJob& job, const SavedPlan& saved) {
  const fuzz::MemoryFile written{to_json(saved, *job.model)};
  ensure(read_plan(written.path(), *job.model) == saved, "a plan reads back as it was");
  const PlannerHints hints{.stages = saved.plan.stages};
  if (!saved.trains()) return job.serve(resolved(saved.plan.devices), saved.micro_batches, hints);
  plan_training(job.objective, job.examples, nullptr,
                {.devices = resolved(saved.plan.devices),
                 .batch_size = job.examples.batch.rows,
                 .schedule = saved.plan.schedule,
                 .hints = hints});
}

void use_profile(const FuzzedJob& job, Profile profile) {
  profile_table(profile, *job.model);
  job.serve(resolved({{}, {}}), 2, {.profile = std::make_shared<const Profile>(std::move(profile))});
}

}  // namespace
}  // namespace troupe::pipeline

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace troupe;
  static const pipeline::FuzzedJob job;
  const fuzz::MemoryFile file{data, size};
  fuzz::allow_refusal([&] { use_plan(job, pipeline::read_plan(file.path(), *job.model)); });
  fuzz::allow_refusal([&] { use_profile(job, pipeline::read_profile(file.path(), *job.model)); });
  return 0;
}
