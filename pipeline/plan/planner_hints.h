#pragma once

#include <map>
#include <memory>
#include <vector>

#include "graph/model.h"
#include "pipeline/compile/layout/plan.h"
#include "pipeline/plan/profile.h"

namespace troupe::pipeline {

/// The devices for the plan that is to follow a running one.
struct Allotment {
  std::vector<Device> devices;
  std::vector<double> slowdowns;
  int replicas = 1;
  bool frees_cuts = false;  ///< What the user has fixed of the plan was for devices that are gone.
};

/// What the planner is told beyond the model, the devices and the user's flags.
struct PlannerHints {
  std::vector<double> slowdowns;  ///< For Plan::slowdowns. If it is empty, they are the profile's.
  std::shared_ptr<const Profile> profile;

  /// What some nodes were seen to allocate for a whole batch. Each gets at least that much room while it
  /// runs.
  std::map<graph::Origin, NodeSizes> node_statistics;

  /// Those of a saved plan, which leave no cut to choose. Empty if there is none.
  std::vector<Plan::Stage> stages;

  /// There will be only one request, so no room is kept for the next to overlap it.
  bool serves_once = false;

  /// A plan that will not run has no devices to defer them to.
  graph::ComputedSizes computed_sizes = graph::ComputedSizes::deferred;

  std::optional<Speed> gpu;  ///< For Plan::gpu.

  /// With that replica's share of the slowdowns, and of the saved stages of inference.
  PlannerHints of_replica(int replica, int replica_count) const;

  /// A plan with the measured speeds, and with no cuts yet.
  Plan draft(std::vector<Device> devices, Schedule schedule) const;

  /// The draft with the saved stages. Throws Refusal if it has another number of them.
  Plan with_saved_stages(Plan draft, const graph::Model& model, const Dataflow& flow) const;

  /// Puts the measurements in place of a flow's estimates. It is for `rows` of a batch's `batch_rows`.
  void inform(Dataflow& flow, std::int64_t rows, std::int64_t batch_rows, const Device& device) const;
};

}  // namespace troupe::pipeline
