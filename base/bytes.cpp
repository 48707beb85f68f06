#include "troupe/bytes.h"

#include <array>
#include <charconv>
#include <cmath>
#include <map>

#include "base/errors.h"
#include "base/text.h"

namespace troupe {

Bytes Bytes::parse(std::string_view text) {
  static const std::map<std::string, double> units{{"", 1},         {"b", 1},       {"kb", 1e3},
                                                   {"mb", 1e6},     {"gb", 1e9},    {"kib", 0x1p10},
                                                   {"mib", 0x1p20}, {"gib", 0x1p30}};
  text = trim(text);
  double amount = 0;
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), amount, std::chars_format::fixed);
  const auto unit = units.find(lower_case(trim({rest, text.end()})));
  const bool valid =
      error == std::errc{} && unit != units.end() && amount >= 0 && amount * unit->second < 0x1p62;
  if (!valid) refuse("{} is not a size: write a number and one of B, KB, MB, GB, KiB, MiB, GiB", quote(text));
  return Bytes{static_cast<std::size_t>(std::round(amount * unit->second))};
}

std::string to_string(Bytes bytes) {
  if (bytes < 1_KiB) return fmt::format("{} B", bytes.count());
  constexpr std::array units{"KiB", "MiB", "GiB", "TiB"};
  double amount = static_cast<double>(bytes.count()) / 1024;
  std::size_t unit = 0;
  constexpr double rounds_to_1024 = 1023.95;
  for (; amount >= rounds_to_1024 && unit + 1 < units.size(); ++unit) amount /= 1024;
  return fmt::format("{:.1f} {}", amount, units[unit]);
}

}  // namespace troupe
