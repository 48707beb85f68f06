#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "troupe/bytes.h"

namespace troupe {

enum class DeviceKind : unsigned char { host, cuda };

/// One entry of a pipeline's device list. Every host entry is a device of its own; a GPU may be listed twice.
struct Device {
  DeviceKind kind = DeviceKind::host;
  int ordinal = 0;                ///< Which GPU.
  std::optional<Bytes> capacity;  ///< By default, an even share of what is free.
  int threads = 0;                ///< Of a host device. By default, an even share of the cores.

  friend bool operator==(const Device&, const Device&) = default;
};

/// Reads a list such as "cuda:0-3,cuda:4@12GiB,cpu@512MiB". Lines separate entries too, and # starts a
/// comment. Throws Refusal for a bad entry or an empty list.
std::vector<Device> parse_devices(std::string_view list);

/// "cpu" or "cuda:1".
std::string to_string(const Device& device);

}  // namespace troupe
