#include "pipeline/runtime/capacities.h"

#include <numeric>

#include "memory/devices.h"
#include "pipeline/runtime/engine.h"
#include "pipeline/schedule/generators.h"

namespace troupe::pipeline {
namespace {

/// It is never run. Installing it starts cuBLASLt on every stage, and links both ways around their ring.
SharedProgram ring_of(int stage_count) {
  const TensorType square{ElementType::float32, {64, 64}};
  const kernels::Operand operand = kernels::Operand::dense(square);
  Program program;
  for (int stage = 0; stage < stage_count; ++stage) {
    program.tasks.push_back(
        {.stage = stage, .instructions = {{{kernels::MatMul{}, {operand, operand}, square}}}});
    program.tasks_of_stage.push_back({stage});
    program.transfers.push_back({stage, (stage + 1) % stage_count});
    program.transfers.push_back({(stage + 1) % stage_count, stage});
  }
  return std::make_shared<const Program>(std::move(program));
}

}  // namespace

std::vector<Device> measure_devices(std::vector<Device> devices, std::shared_ptr<const graph::Model> model,
                                    Peers* peers) {
  if (peers != nullptr) return peers->resolve(std::move(devices), {});
  std::vector<Device> resolved = memory::resolve_devices(devices, true);
  std::vector<Device> gpus = resolved;
  std::erase_if(gpus, [](const Device& device) { return device.kind != DeviceKind::cuda; });
  const auto is_settled = [](const Device& device) {
    return device.kind == DeviceKind::host || device.capacity;
  };
  if (gpus.empty() || (!devices.empty() && std::ranges::all_of(devices, is_settled))) return resolved;

  std::vector<int> ranks(gpus.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  const Plan plan{gpus, inference_schedule(ranks, 1), std::vector<Plan::Stage>(gpus.size())};
  Engine warm_up{{std::move(model), plan}, std::make_unique<StepAdmission>()};
  warm_up.install({{ring_of(plan.stage_count())}, std::vector<memory::Footprint>(gpus.size())});
  warm_up.drain();
  return memory::resolve_devices(std::move(devices), true);
}

}  // namespace troupe::pipeline
