#include "pipeline/job/devices_file.h"

#include "base/errors.h"
#include "base/log.h"
#include "base/text.h"
#include "io/file.h"
#include "memory/devices.h"

namespace troupe::pipeline {

std::vector<Device> listed_devices(const PipelineOptions& options, const std::vector<Device>& otherwise) {
  if (options.threads < 0) refuse("the number of threads cannot be {}", options.threads);
  std::vector<Device> devices = options.devices.empty() ? otherwise : options.devices;
  if (!options.devices_file.empty()) {
    if (!options.devices.empty()) refuse("give either the devices or a file of them, not both");
    const std::string text = io::read_text(options.devices_file);
    try {
      devices = parse_devices(text);
    } catch (const Refusal& refusal) {
      refuse("{}: {}", quote(options.devices_file.string()), refusal.what());
    }
  }
  if (options.threads == 0) return devices;
  if (devices.empty()) {
    devices = memory::resolve_devices({}, true);
    for (Device& device : devices) device.capacity.reset();
  }
  for (Device& device : devices) device.threads = device.kind == DeviceKind::host ? options.threads : 0;
  return devices;
}

DevicesFile::DevicesFile(std::filesystem::path path, int host_threads)
    : path_(std::move(path)), host_threads_(host_threads), latest_(read()), handled_(latest_) {}

DevicesFile::Reading DevicesFile::read() const try {
  if (std::error_code error; !std::filesystem::is_regular_file(path_, error)) refuse("it is not a file");
  Reading reading{parse_devices(io::read_text(path_))};
  for (Device& device : reading.devices) device.threads = device.kind == DeviceKind::host ? host_threads_ : 0;
  return reading;
} catch (const Error& error) {
  return {.fault = error.what()};
}

void DevicesFile::look(const std::function<void(std::vector<Device>)>& set_devices, Clock::time_point now) {
  if (path_.empty()) return;
  if (Reading reading = read(); reading != latest_) {
    latest_ = std::move(reading);
    changed_ = now;
  }
  if (latest_ == handled_ || now - changed_ < settling_time) return;
  handled_ = latest_;
  try {
    if (!latest_.fault.empty()) refuse("the present devices stay, because {}", latest_.fault);
    set_devices(latest_.devices);
  } catch (const Refusal& refusal) {
    log::warning("{} has changed, but {}", quote(path_.string()), refusal.what());
  }
}

}  // namespace troupe::pipeline
