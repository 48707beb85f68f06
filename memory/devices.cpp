#include "memory/devices.h"

#include <algorithm>
#include <map>

#include "base/errors.h"
#include "base/log.h"
#include "base/text.h"
#include "memory/backend.h"
#include "memory/cuda/gpus.h"
#include "memory/host_resources.h"

namespace troupe::memory {

namespace {

constexpr std::size_t devices_max = 1024;

std::vector<Device> default_devices() {
  std::vector<Device> devices;
  const int gpus = cuda::count_gpus().count;
  if (gpus == 0) devices.resize(std::min(usable_cores(), 2));
  for (int ordinal = 0; ordinal < gpus; ++ordinal)
    devices.push_back({.kind = DeviceKind::cuda, .ordinal = ordinal});
  return devices;
}

MemorySupply supply_of(const Device& device, bool must_exist) {
  if (device.kind == DeviceKind::host) return host_memory();
  const cuda::GpuCount found = cuda::count_gpus();
  if (device.ordinal < 0 || device.ordinal >= found.count) {
    const std::string name = to_string(device);
    refuse("there is no {}: {}; {}", name,
           found.count == 0 ? found.reason : fmt::format("this process sees {}", counted(found.count, "GPU")),
           must_exist ? "`troupe devices` lists what there is"
                      : fmt::format("to plan without it, give it a cap such as {}@80GiB", name));
  }
  const cuda::GpuDescription gpu = cuda::describe_gpu(device.ordinal);
  return {gpu.total, gpu.free - std::min(gpu.free, gpu_margin(gpu.total))};
}

/// Gives a capacity to the entries, all of one memory, that have none.
void share_memory(const std::vector<Device*>& entries, bool must_exist, Bytes held) {
  Bytes capped;
  std::size_t uncapped = 0;
  for (const Device* entry : entries) {
    // Stops short of overflow, far above any memory.
    capped = std::min(capped + entry->capacity.value_or(Bytes{}), Bytes{std::size_t{1} << 62U});
    if (!entry->capacity) ++uncapped;
  }
  if (uncapped == 0 && !must_exist) return;

  const std::string name = to_string(*entries.front());
  MemorySupply supply = supply_of(*entries.front(), must_exist);
  supply.available += held;
  if (capped > supply.total) {
    refuse("the caps on {} come to {}, but it has {}; lower them", name, to_string(capped),
           to_string(supply.total));
  }
  if (uncapped == 0) {
    if (capped <= supply.available) return;
    log::warning("the caps on {} come to {}, but only {} is free", name, to_string(capped),
                 to_string(supply.available));
    return;
  }
  const Bytes left = supply.available - std::min(capped, supply.available);
  const Bytes share{left.count() / uncapped / alignment * alignment};
  if (share == Bytes{}) {
    refuse("{} has {} free and caps take {}, which leaves nothing for an entry with no cap", name,
           to_string(supply.available), to_string(capped));
  }
  for (Device* entry : entries) entry->capacity = entry->capacity.value_or(share);
}

void share_cores(std::vector<Device>& devices) {
  const auto hosts = static_cast<int>(std::ranges::count(devices, DeviceKind::host, &Device::kind));
  for (Device& device : devices) {
    if (device.threads < 0) refuse("a device cannot have {} threads", device.threads);
    if (device.kind == DeviceKind::host && device.threads == 0)
      device.threads = std::max(usable_cores() / hosts, 1);
  }
}

}  // namespace

Bytes gpu_margin(Bytes total) { return std::min(1_GiB, Bytes{total.count() / 8}); }

std::vector<Device> resolve_devices(std::vector<Device> devices, bool must_exist, HeldBytes held) {
  if (devices.empty()) devices = default_devices();
  if (devices.size() > devices_max)
    refuse("a pipeline takes at most {} devices, not {}", devices_max, devices.size());
  std::map<std::string, std::vector<Device*>> entries_by_memory;
  for (Device& device : devices) entries_by_memory[to_string(device)].push_back(&device);
  for (const auto& [name, entries] : entries_by_memory) share_memory(entries, must_exist, held[name]);
  share_cores(devices);
  return devices;
}

}  // namespace troupe::memory
