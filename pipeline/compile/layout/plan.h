#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "graph/graph.h"
#include "pipeline/compile/flow/cost.h"
#include "pipeline/compile/flow/recomputation.h"
#include "pipeline/schedule/schedule.h"
#include "troupe/device.h"

namespace troupe::pipeline {

using troupe::to_string;  // The overload for actions would hide it.

/// Where each model node runs, and in what order. It holds for any input shapes. With replicas, each has a
/// run of the stages, and replicas.h gives the plans that the compiler takes.
struct Plan {
  struct Stage {
    graph::Origin first_node = 0;  ///< It ends where the next starts, so it may be empty.
    Recomputation recomputation = Recomputation::none;

    friend bool operator==(const Stage&, const Stage&) = default;
  };

  std::vector<Device> devices;  ///< Each with its capacity. A schedule's ranks are places in this list.
  Schedule schedule;
  std::vector<Stage> stages;

  /// By device: how many times longer than estimated its work was measured to take. Empty if none was.
  std::vector<double> slowdowns;

  std::optional<LinkSpeed> link;  ///< As measured, if it was.
  double update_factor = 1;       ///< The optimizer's measured time, over its estimate.
  std::optional<Speed> gpu;       ///< If the user has named one.

  int stage_count() const { return schedule.stage_count(); }
  int replica_count() const { return schedule.replica_count; }
  int rank_of(int stage) const { return schedule.rank_of_stage[stage]; }
  const Device& device_of(int stage) const { return devices[rank_of(stage)]; }

  /// What every estimate of a stage's time goes by.
  Speed speed_of(int stage) const {
    const Device& device = device_of(stage);
    Speed speed = (gpu && device.kind == DeviceKind::cuda ? *gpu : Speed::of(device))
                      .slowed(slowdowns.empty() ? 1 : slowdowns[rank_of(stage)]);
    speed.link = link.value_or(speed.link);
    return speed;
  }

  /// The node after a stage's last.
  graph::Origin end_of(int stage, std::size_t node_count) const {
    const bool is_last =
        stage + 1 == stage_count() || schedule.replica_of(stage + 1) != schedule.replica_of(stage);
    return is_last ? static_cast<graph::Origin>(node_count) : stages[stage + 1].first_node;
  }

  /// For a plan of one replica.
  int stage_of(graph::Origin node) const {
    return static_cast<int>(std::ranges::upper_bound(stages, node, {}, &Stage::first_node) - stages.begin()) -
           1;
  }

  friend bool operator==(const Plan&, const Plan&) = default;
};

}  // namespace troupe::pipeline
