#include "memory/host_resources.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <optional>
#include <sstream>

#include "base/errors.h"
#include "base/text.h"

namespace troupe::memory {

namespace {

/// The number after `key` in a file of "key number" lines.
std::optional<std::size_t> read_statistic(const std::filesystem::path& path, std::string_view key) {
  std::ifstream file{path};
  for (std::string line; std::getline(file, line);) {
    std::istringstream fields{line};
    std::string name;
    std::size_t number = 0;
    if (fields >> name >> number && name == key) return number;
  }
  return std::nullopt;
}

/// The names that one version of control groups uses.
struct Hierarchy {
  std::string_view controller;  ///< In /proc/self/cgroup.
  std::string_view mount;
  std::string_view limit;
  std::string_view in_use;  ///< In memory.stat. It leaves out the page cache, which gives way.
};

constexpr std::array hierarchies{
    Hierarchy{"", "sys/fs/cgroup", "memory.max", "anon"},
    Hierarchy{"memory", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"}};

void apply_limit(MemorySupply& supply, const Hierarchy& hierarchy, const std::filesystem::path& group) {
  std::size_t limit = 0;
  if (!(std::ifstream{group / hierarchy.limit} >> limit)) return;  // Absent, or "max".
  const std::size_t in_use = read_statistic(group / "memory.stat", hierarchy.in_use).value_or(0);
  supply.total = std::min(supply.total, Bytes{limit});
  supply.available = std::min(supply.available, Bytes{limit - std::min(in_use, limit)});
}

}  // namespace

MemorySupply host_memory(const std::filesystem::path& root) {
  const std::filesystem::path statistics = root / "proc/meminfo";
  const auto total = read_statistic(statistics, "MemTotal:");
  const auto available = read_statistic(statistics, "MemAvailable:");
  if (!total || !available) fail("cannot read the host's memory size from {}", statistics.string());
  MemorySupply supply{1_KiB * *total, 1_KiB * *available};

  std::ifstream groups{root / "proc/self/cgroup"};
  for (std::string number, controller, name; std::getline(groups, number, ':') &&
                                             std::getline(groups, controller, ':') &&
                                             std::getline(groups, name);) {
    const auto* hierarchy = std::ranges::find(hierarchies, controller, &Hierarchy::controller);
    if (hierarchy == hierarchies.end()) continue;
    // Every ancestor's limit holds too. The name starts with a slash, so its first part is the mount itself.
    std::filesystem::path group = root / hierarchy->mount;
    for (const std::string_view part : split(name, '/')) apply_limit(supply, *hierarchy, group /= part);
  }
  return supply;
}

int usable_cores() {
  std::array<cpu_set_t, 8> mask{};  // Linux has at most 8,192 cores.
  if (sched_getaffinity(0, sizeof mask, mask.data()) != 0) fail("cannot read this thread's affinity mask");
  return CPU_COUNT_S(sizeof mask, mask.data());
}

}  // namespace troupe::memory
