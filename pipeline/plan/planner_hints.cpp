#include "pipeline/plan/planner_hints.h"

#include "base/errors.h"
#include "base/text.h"
#include "pipeline/plan/cuts.h"
#include "pipeline/schedule/replicas.h"

namespace troupe::pipeline {
namespace {

void reserve_for(const std::map<graph::Origin, NodeSizes>& statistics, double share, const Device& device,
                 Dataflow& flow) {
  std::map<graph::Origin, Dataflow::Operation*> first_operations;
  graph::Origin last_node = statistics.rbegin()->first;
  for (Dataflow::Operation& operation : flow.operations) {
    if (!operation.backward && !operation.floating)
      first_operations.try_emplace(operation.origin, &operation);
    last_node = std::max(last_node, operation.origin);
  }
  if (first_operations.empty()) return;
  const std::vector<NodeSizes> own = node_sizes(flow, device, last_node + 1);
  for (const auto& [node, seen] : statistics) {
    // A node that is only a view here, or was fused away, is paid for by the next that computes.
    const auto next = first_operations.lower_bound(node);
    const auto [computing_node, operation] =
        next != first_operations.end() ? *next : *first_operations.rbegin();
    const double wanted = share * static_cast<double>((seen.outputs + seen.temporaries).count());
    const auto planned =
        static_cast<double>((own[computing_node].outputs + own[computing_node].temporaries).count());
    if (wanted > planned)
      operation->reserve = std::max(operation->reserve, Bytes{static_cast<std::size_t>(wanted - planned)});
  }
}

}  // namespace

PlannerHints PlannerHints::of_replica(int replica, int replica_count) const {
  PlannerHints own = *this;
  own.slowdowns = share_of(slowdowns, replica, replica_count);
  own.stages = share_of(stages, replica, replica_count);
  return own;
}

Plan PlannerHints::draft(std::vector<Device> devices, Schedule schedule) const {
  Plan plan{std::move(devices), std::move(schedule), {}, slowdowns};
  plan.stages.resize(plan.stage_count());
  plan.gpu = gpu;
  if (!profile) return plan;
  plan.link = profile->link;
  plan.update_factor = profile->factor_of(profile->samples.front().total(Phase::update)).value_or(1);
  if (!slowdowns.empty() || profile->peers.empty()) return plan;
  for (const Device& device : plan.devices) {
    const auto peer = std::ranges::find_if(
        profile->peers, [&](const Profile::Peer& other) { return is_same_hardware(other.device, device); });
    plan.slowdowns.push_back(peer != profile->peers.end() ? peer->slowdown : 1);
  }
  return plan;
}

Plan PlannerHints::with_saved_stages(Plan draft, const graph::Model& model, const Dataflow& flow) const {
  if (stages.size() != draft.stages.size()) {
    refuse("the saved plan has {}, but the devices hold {}", counted(stages.size(), "stage"),
           draft.stages.size());
  }
  draft.stages = stages;
  for (Plan::Stage& stage : draft.stages) stage.first_node = settle_cut(model, flow, stage.first_node);
  return draft;
}

void PlannerHints::inform(Dataflow& flow, std::int64_t rows, std::int64_t batch_rows,
                          const Device& device) const {
  if (profile) profile->calibrate(flow, rows);
  if (node_statistics.empty()) return;
  const double share =
      static_cast<double>(rows) / static_cast<double>(std::max<std::int64_t>({rows, batch_rows, 1}));
  reserve_for(node_statistics, share, device, flow);
}

}  // namespace troupe::pipeline
