#pragma once

#include <optional>
#include <span>
#include <vector>

#include "pipeline/compile/flow/state.h"
#include "troupe/device.h"

namespace troupe::pipeline {

/// For each entry of `after`, the place in `before` of the same device: the n-th "cpu" or "cuda:1" of one
/// list is the n-th of the other.
std::vector<std::optional<int>> match_devices(std::span<const Device> before, std::span<const Device> after);

/// The state that a list of devices holds.
struct StatePlacement {
  struct Entry {
    StateKey key;
    int rank = 0;
    Bytes size;
    Bytes contents = size;  ///< What is worth moving, from its start. Only then may its size change.
  };

  std::vector<Device> devices;
  std::vector<Entry> tensors;
};

/// How to get from one plan's placement to another's, a tensor at a time.
struct MigrationPlan {
  struct Copy {
    int place = 0;
    Bytes size;
    Bytes contents = size;
  };

  struct Step {
    std::optional<int> destination;  ///< The copy that it makes, if any.
    int source = 0;
    bool frees_source = false;  ///< Afterwards.
  };

  /// The old devices, then the new ones, each with the most that it may hold meanwhile. The last is host
  /// memory, for tensors that must make way before there is room for them.
  std::vector<Device> places;

  std::vector<Copy> copies;  ///< The old tensors come first, in their order.
  std::vector<Step> steps;

  /// For each new tensor, the copy that becomes it. Absent if there was none before.
  std::vector<std::optional<int>> heirs;

  Bytes moved;
};

/// No device ever holds more than the larger of its two capacities. A tensor that keeps its device and its
/// size is not copied.
MigrationPlan plan_migration(const StatePlacement& before, const StatePlacement& after);

}  // namespace troupe::pipeline
