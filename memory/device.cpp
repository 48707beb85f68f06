#include "troupe/device.h"

#include <algorithm>
#include <charconv>

#include "base/errors.h"
#include "base/text.h"

namespace troupe {

namespace {

Device parse_device_name(std::string_view text) {
  const std::string name = lower_case(trim(text));
  if (name == "cpu") return {.kind = DeviceKind::host};
  if (name == "cuda") return {.kind = DeviceKind::cuda};
  if (constexpr std::string_view prefix = "cuda:"; name.starts_with(prefix)) {
    const char* end = name.data() + name.size();
    int ordinal = 0;
    const auto [rest, error] = std::from_chars(name.data() + prefix.size(), end, ordinal);
    if (error == std::errc{} && rest == end && ordinal >= 0)
      return {.kind = DeviceKind::cuda, .ordinal = ordinal};
  }
  refuse("write cpu or cuda:N, with an optional cap such as @12GiB");
}

Device parse_device(std::string_view entry) try {
  const std::size_t at = entry.find('@');
  Device device = parse_device_name(entry.substr(0, at));
  if (at != std::string_view::npos) device.capacity = Bytes::parse(entry.substr(at + 1));
  return device;
} catch (const Refusal& refusal) {
  refuse("{} is not a device: {}", quote(trim(entry)), refusal.what());
}

/// A line's entries, without the quotes and the empty cells at the end that a spreadsheet adds.
std::vector<std::string> entries_in(std::string_view line) {
  std::string text{line.substr(0, line.find('#'))};
  std::erase(text, '"');
  std::ranges::replace(text, ';', ',');
  text.erase(text.find_last_not_of(", \t\r") + 1);
  if (text.find(',') == std::string::npos) std::ranges::replace(text = std::string{trim(text)}, '\t', ',');
  if (text.empty()) return {};
  const std::vector<std::string_view> entries = split(text, ',');
  return {entries.begin(), entries.end()};
}

}  // namespace

std::vector<Device> parse_devices(std::string_view list) {
  std::vector<Device> devices;
  for (const std::string_view line : split(without_byte_order_mark(list), '\n')) {
    for (const std::string& entry : entries_in(line)) devices.push_back(parse_device(entry));
  }
  if (devices.empty()) refuse("the device list is empty: write one such as cuda:0,cuda:1 or cpu,cpu");
  return devices;
}

std::string to_string(const Device& device) {
  return device.kind == DeviceKind::host ? "cpu" : fmt::format("cuda:{}", device.ordinal);
}

}  // namespace troupe
