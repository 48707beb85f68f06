#include "troupe/device.h"

#include <algorithm>
#include <charconv>

#include "base/errors.h"
#include "base/text.h"

namespace troupe {

namespace {

std::optional<int> ordinal_in(std::string_view text) {
  int ordinal = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), ordinal);
  return error == std::errc{} && rest == text.data() + text.size() && ordinal >= 0 ? std::optional{ordinal}
                                                                                   : std::nullopt;
}

std::vector<Device> devices_named(std::string_view text) {
  constexpr int range_max = 1 << 16;
  const std::string name = lower_case(trim(text));
  if (name == "cpu") return {{.kind = DeviceKind::host}};
  if (name == "cuda") return {{.kind = DeviceKind::cuda}};
  if (constexpr std::string_view prefix = "cuda:"; name.starts_with(prefix)) {
    const std::vector<std::string_view> ends = split(std::string_view{name}.substr(prefix.size()), '-');
    const std::optional<int> first = ordinal_in(ends.front());
    const std::optional<int> last = ordinal_in(ends.back());
    if (ends.size() <= 2 && first && last >= first && *last - *first < range_max) {
      std::vector<Device> range;
      for (int step = 0; step <= *last - *first; ++step)
        range.push_back({.kind = DeviceKind::cuda, .ordinal = *first + step});
      return range;
    }
  }
  refuse("write cpu or cuda:N, or a range such as cuda:0-7, with an optional cap such as @12GiB");
}

void add_entry(std::string_view entry, std::vector<Device>& devices) try {
  const std::size_t at = entry.find('@');
  for (Device& device : devices_named(entry.substr(0, at))) {
    if (at != std::string_view::npos) device.capacity = Bytes::parse(entry.substr(at + 1));
    devices.push_back(device);
  }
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
    for (const std::string& entry : entries_in(line)) add_entry(entry, devices);
  }
  if (devices.empty()) refuse("the device list is empty: write one such as cuda:0,cuda:1 or cpu,cpu");
  return devices;
}

std::string to_string(const Device& device) {
  return device.kind == DeviceKind::host ? "cpu" : fmt::format("cuda:{}", device.ordinal);
}

}  // namespace troupe
