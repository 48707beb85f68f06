#include "pipeline/runtime/survivors.h"

#include "memory/cuda/gpus.h"
#include "pipeline/plan/migration_plan.h"
#include "pipeline/runtime/device/network.h"

namespace troupe::pipeline {
namespace {

/// CUDA fails every later call on a GPU that has crashed.
bool is_dead_gpu(const Device& device) try {
  if (device.kind == DeviceKind::cuda) memory::cuda::describe_gpu(device.ordinal);
  return false;
} catch (const Error&) {
  return true;
}

}  // namespace

Survivors::Survivors(const Statistics& failed, Plan present) : present_(std::move(present)) {
  const std::vector<Device>& devices = failed.plan->devices;
  std::set<int> ranks;
  for (int rank = 0; rank < std::ssize(devices); ++rank) {
    if (is_dead_gpu(devices[rank])) ranks.insert(rank);
  }
  // The first to notice a crash may be a healthy peer, so it is blamed only if none is dead.
  if (ranks.empty()) ranks.insert(failed.failed_ranks->begin(), failed.failed_ranks->end());
  const WorkerMap workers{*failed.plan};
  for (const int rank : ranks) {
    const std::string name = workers.name(workers.of_rank(rank));
    if (std::ranges::count(lost_, name) == 0) lost_.push_back(name);
  }
  for (const std::optional<int> before : match_devices(devices, present_.devices))
    is_lost_.push_back(before && ranks.contains(*before));
}

std::vector<Allotment> Survivors::allotments() const {
  if (lost_.empty()) return {};
  const auto length = static_cast<int>(present_.devices.size()) / present_.replica_count();
  Allotment whole = allot([&](int rank) {
    const auto first = is_lost_.begin() + (rank - rank % length);
    return std::count(first, first + length, true) == 0;
  });
  whole.replicas = static_cast<int>(whole.devices.size()) / length;
  const Allotment all = allot([&](int rank) { return !is_lost_[rank]; });
  if (all.devices.empty()) return {};
  return whole.replicas > 0 ? std::vector{whole, all} : std::vector{all};
}

Allotment Survivors::allot(const std::function<bool(int rank)>& takes) const {
  Allotment allotment{.frees_cuts = true};
  for (int rank = 0; rank < std::ssize(present_.devices); ++rank) {
    if (!takes(rank)) continue;
    allotment.devices.push_back(present_.devices[rank]);
    if (!present_.slowdowns.empty()) allotment.slowdowns.push_back(present_.slowdowns[rank]);
  }
  return allotment;
}

}  // namespace troupe::pipeline
