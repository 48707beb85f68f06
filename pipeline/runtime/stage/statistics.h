#pragma once

#include <memory>
#include <vector>

#include "actors/dispatcher.h"
#include "kernels/call_counts.h"
#include "memory/footprint.h"
#include "pipeline/compile/layout/plan.h"

namespace troupe::pipeline {

/// Where a stage's time has gone since its plan came into force.
struct StageTimes {
  actors::Duration busy{};     ///< Computing.
  actors::Duration waiting{};  ///< With work to do, for its inputs or its device.
  double planned_seconds = 0;  ///< What the plan expected `busy` to be.
};

struct StageReport : StageTimes {
  int stage = 0;
  memory::Footprint state;          ///< Its weights, gradients and optimizer state.
  memory::Footprint device_memory;  ///< With the activations, links and workspace, which stages share.
  memory::Footprint device_peak;
  int queue_depth = 0;        ///< Tasks that it has been told to run, and has not finished.
  kernels::CallCounts calls;  ///< Of all the tasks that it has been told to run.
};

/// A change of plan that has been carried out.
struct Rebalance {
  enum class Reason : std::uint8_t { capacity, devices, shape, slowdown, device_lost };

  std::int64_t step = 0;  ///< The first under the new plan. In serving, micro-batches are counted.
  Reason reason = Reason::capacity;
  Bytes moved;
  std::chrono::duration<double> pause{};  ///< How long it kept all devices from working.
  std::chrono::steady_clock::time_point ended;
  std::vector<std::string> lost;  ///< The devices that have failed.
};

/// Why a change of plan is asked for.
struct Trigger {
  Rebalance::Reason reason = Rebalance::Reason::capacity;
  std::chrono::steady_clock::time_point noticed = std::chrono::steady_clock::now();
  std::vector<std::string> lost;

  /// The old plan's state is gone, so nothing moves, and all is loaded anew.
  bool restarts() const { return reason == Rebalance::Reason::device_lost; }
};

/// What the scheduler knows of a running pipeline. Stages report after every step, and while serving after
/// every micro-batch, or as often as they can.
struct Statistics {
  std::shared_ptr<const Plan> plan;
  std::vector<StageReport> stages;
  int queued_count = 0;             ///< Requests and steps that have not been admitted in full.
  int in_flight_count = 0;          ///< Micro-batches of requests, and steps, that are on the devices.
  std::int64_t finished_count = 0;  ///< Of those.
  std::vector<Rebalance> rebalances;

  /// If a DeviceLost has ended the pipeline, and no stall: the ranks that met it, if any did.
  std::optional<std::vector<int>> failed_ranks;
};

}  // namespace troupe::pipeline
