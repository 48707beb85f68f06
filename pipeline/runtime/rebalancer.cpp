#include "pipeline/runtime/rebalancer.h"

#include <fmt/ranges.h>

#include "base/errors.h"
#include "base/log.h"
#include "base/text.h"
#include "memory/devices.h"
#include "pipeline/plan/migration_plan.h"
#include "pipeline/runtime/engine.h"
#include "pipeline/runtime/survivors.h"

namespace troupe::pipeline {
namespace {

/// A new plan must be predicted to be this much faster.
constexpr double speedup_min = 1.05;

bool same_device(const Device& one, const Device& other) { return to_string(one) == to_string(other); }

}  // namespace

Rebalancer::Rebalancer(Subject& subject, std::chrono::duration<double> slowdown_patience, Peers* peers)
    : subject_(subject), peers_(peers), detector_(slowdown_patience) {
  if (!(slowdown_patience.count() >= 0)) refuse("the patience with a slow device must be 0 seconds or more");
}

void Rebalancer::set_devices(std::vector<Device> devices) try {
  Trigger trigger;
  const Fit present = subject_.present();
  const Plan& plan = present.plan;
  devices = completed(std::move(devices), present);
  if (devices == plan.devices) return;
  if (!std::ranges::equal(devices, plan.devices, same_device)) trigger.reason = Rebalance::Reason::devices;
  std::vector<double> slowdowns;
  for (const std::optional<int> rank : match_devices(plan.devices, devices)) {
    if (!plan.slowdowns.empty()) slowdowns.push_back(rank ? plan.slowdowns[*rank] : 1);
  }
  adopt(subject_.propose({std::move(devices), std::move(slowdowns), plan.replica_count()}), trigger);
} catch (const Refusal& refusal) {
  refuse("the present plan stays, because {}", refusal.what());
}

/// Host devices keep their threads, which decide the last bits. What the pipeline holds counts as free.
std::vector<Device> Rebalancer::completed(std::vector<Device> devices, const Fit& present) {
  if (devices.empty()) refuse("the device list is empty");
  const std::vector<Device>& old = present.plan.devices;
  memory::HeldBytes held;
  std::vector<Bytes> held_by_rank;
  for (auto memory = present.memory.begin(); const Device& device : old) {
    held[to_string(device)] += held_by_rank.emplace_back(memory++->total());
    if (device.kind == DeviceKind::host) host_threads_ = device.threads;
  }
  for (auto device = devices.begin(); const std::optional<int> rank : match_devices(old, devices)) {
    if (device->kind == DeviceKind::host && device->threads == 0)
      device->threads = rank ? old[*rank].threads : host_threads_;
    ++device;
  }
  if (peers_ != nullptr) return peers_->resolve(std::move(devices), held_by_rank);
  return memory::resolve_devices(std::move(devices), true, held);
}

void Rebalancer::review(const Statistics& statistics) {
  if (statistics.rebalances.size() != adopted_count_) return;  // They are still an earlier plan's.
  const std::optional<SlowdownDetector::Factors> factors = detector_.observe(statistics);
  if (!factors) return;
  const Trigger trigger{Rebalance::Reason::slowdown};
  if (const std::optional<Proposal> proposal = propose_for(*factors)) {
    adopt(*proposal, trigger);
    detector_.double_patience();  // So that a device whose speed comes and goes is soon left alone.
  } else {
    detector_.tolerate(*factors);
  }
}

std::optional<Rebalancer::Proposal> Rebalancer::propose_for(const SlowdownDetector::Factors& factors) {
  Plan plan = subject_.present().plan;
  std::vector<double>& slowdowns = plan.slowdowns;
  slowdowns.resize(factors.size(), 1);
  std::ranges::transform(slowdowns, factors, slowdowns.begin(), std::multiplies{});
  const double least = std::ranges::min(slowdowns);
  for (double& slowdown : slowdowns) slowdown /= least;
  try {
    Proposal proposal = subject_.propose({plan.devices, slowdowns, plan.replica_count()});
    if (subject_.predict_seconds(proposal.plan) * speedup_min > subject_.predict_seconds(plan))
      return std::nullopt;
    return proposal;
  } catch (const Refusal&) {
    return std::nullopt;  // The present cuts fit, and the search has found no others that do.
  }
}

bool Rebalancer::recover(const Statistics& statistics) {
  if (peers_ != nullptr || !statistics.failed_ranks || std::exchange(has_given_up_, true)) return false;
  Trigger trigger{Rebalance::Reason::device_lost};
  const Survivors survivors{statistics, subject_.present().plan};
  trigger.lost = survivors.lost();
  for (const Allotment& allotment : survivors.allotments()) {
    try {
      const Proposal proposal = subject_.propose(allotment);
      log::warning("{} failed, so the job goes on with {}", fmt::join(trigger.lost, " and "),
                   counted(allotment.devices.size(), "device"));
      adopted_count_ = statistics.rebalances.size();
      adopt(proposal, trigger);
      has_given_up_ = false;
      return true;
    } catch (const Refusal& refusal) {
      log::warning("the job cannot go on with {}: {}", counted(allotment.devices.size(), "device"),
                   refusal.what());
    }
  }
  return false;
}

void Rebalancer::drain(Engine& engine) {
  retrying([&] { engine.drain(); }, [&] { return recover(engine.statistics()); });
}

void Rebalancer::adopt(const Proposal& proposal, const Trigger& trigger) {
  proposal.adopt(trigger);
  ++adopted_count_;
  detector_.restart();
}

void require_movable(const graph::Model& model) {
  for (const graph::ModelNode& node : model.nodes) {
    if (!node.movable)
      refuse("it takes a new plan, and stage {} has not said that it may be moved", quote(node.name));
  }
}

}  // namespace troupe::pipeline
