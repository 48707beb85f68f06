#pragma once

#include <chrono>
#include <filesystem>
#include <functional>

#include "troupe/pipeline_options.h"

namespace troupe::pipeline {

/// The devices that the options list, in `devices` or in their file, or else `otherwise`. It is empty if the
/// user has left the devices and their threads to troupe.
std::vector<Device> listed_devices(const PipelineOptions& options, const std::vector<Device>& otherwise = {});

/// Follows a file that holds a device list. A pipe, or an empty path, never changes.
class DevicesFile {
 public:
  using Clock = std::chrono::steady_clock;

  /// Half of a list may be a valid list too, so a text counts once it has stayed the same for this long.
  static constexpr std::chrono::milliseconds settling_time{50};

  /// What the file holds now is taken to be in force. Host entries get `host_threads`.
  explicit DevicesFile(std::filesystem::path path, int host_threads = 0);

  /// Passes a new list on, once. A bad file, or a Refusal from `set_devices`, costs one warning.
  void look(const std::function<void(std::vector<Device>)>& set_devices,
            Clock::time_point now = Clock::now());

 private:
  /// The list, or why there is none.
  struct Reading {
    std::vector<Device> devices;
    std::string fault;

    friend bool operator==(const Reading&, const Reading&) = default;
  };

  Reading read() const;

  std::filesystem::path path_;
  int host_threads_;
  Reading latest_;
  Reading handled_;
  Clock::time_point changed_;
};

}  // namespace troupe::pipeline
