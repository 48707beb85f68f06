#include "pipeline/remote/rank_inventory.h"

#include <sched.h>

#include "base/text.h"
#include "memory/cuda/gpus.h"
#include "memory/devices.h"
#include "memory/host_resources.h"

namespace troupe::pipeline {

control::Hello describe_process() {
  std::array<cpu_set_t, 8> mask{};
  sched_getaffinity(0, sizeof mask, mask.data());
  return {.affinity = {reinterpret_cast<const char*>(mask.data()), sizeof mask},
          .core_count = memory::usable_cores(),
          .gpu_count = memory::cuda::count_gpus().count};
}

std::vector<Device> RankInventory::default_devices() const {
  std::vector<Device> devices;
  std::map<int, int> counts;  // By machine.
  for (int rank = 0; rank < topology_.count(); ++rank) {
    const int place = counts[topology_.machines[rank]]++;
    const int gpus = hellos_[rank].gpu_count;
    if (gpus > 1 && place >= gpus) {
      refuse(
          "rank {} has no GPU of its own, since its machine has {}; start fewer ranks there, or list the "
          "devices",
          rank, gpus);
    }
    // A launcher that gives each rank one GPU calls them all 0.
    devices.push_back(gpus == 0 ? Device{} : Device{DeviceKind::cuda, gpus == 1 ? 0 : place});
  }
  return devices;
}

std::vector<control::CapacityQuery> RankInventory::queries(std::vector<Device> devices,
                                                           std::span<const Bytes> held) {
  check(devices, !held.empty());
  const int threads = default_threads(devices);
  for (Device& device : devices) {
    if (device.kind == DeviceKind::host && device.threads == 0) device.threads = threads;
  }
  std::vector<control::CapacityQuery> queries(devices.size());
  for (int rank = 0; control::CapacityQuery & query : queries) {
    for (int other = 0; other < std::ssize(devices); ++other) {
      if (other == rank) query.own = query.devices.size();
      if (other != rank && !share_host(devices, rank, other)) continue;
      query.devices.push_back(devices[other]);
      if (other < std::ssize(held)) query.held += held[other];
    }
    ++rank;
  }
  return queries;
}

void RankInventory::check(std::span<const Device> devices, bool is_running) {
  if (is_running ? std::ssize(devices) > topology_.count() : std::ssize(devices) != topology_.count()) {
    refuse("the list has {}, but there are {} ranks, and each has one", counted(devices.size(), "device"),
           topology_.count());
  }
  if (!is_running) first_devices_.assign(devices.begin(), devices.end());
  for (std::size_t rank = 0; rank < devices.size(); ++rank) {
    if (to_string(devices[rank]) != to_string(first_devices_[rank]))
      refuse("rank {} has {}, and cannot change to {}", rank, to_string(first_devices_[rank]),
             to_string(devices[rank]));
  }
}

/// One number for all, since it decides the last bits. Ranks that the launcher has not bound share their
/// cores.
int RankInventory::default_threads(std::span<const Device> devices) const {
  int least = std::numeric_limits<int>::max();
  for (int rank = 0; rank < std::ssize(devices); ++rank) {
    int sharers = 0;
    for (int other = 0; other < std::ssize(devices); ++other)
      sharers +=
          share_host(devices, rank, other) && hellos_[rank].affinity == hellos_[other].affinity ? 1 : 0;
    if (sharers > 0) least = std::min(least, hellos_[rank].core_count / sharers);
  }
  return std::max(least, 1);
}

bool RankInventory::share_host(std::span<const Device> devices, int one, int other) const {
  return devices[one].kind == DeviceKind::host && devices[other].kind == DeviceKind::host &&
         topology_.machines[one] == topology_.machines[other];
}

Device answer(const control::CapacityQuery& query) {
  const Device& asked = query.devices[query.own];
  Device device = memory::resolve_devices(query.devices, true, {{to_string(asked), query.held}})[query.own];
  // NCCL and cuBLASLt have not taken their memory yet, so they get a margin of their own.
  if (device.kind == DeviceKind::cuda && !asked.capacity && query.held == Bytes{}) {
    const Bytes margin = memory::gpu_margin(memory::cuda::describe_gpu(device.ordinal).total);
    *device.capacity -= std::min(margin, Bytes{device.capacity->count() / 2});
  }
  return device;
}

}  // namespace troupe::pipeline
