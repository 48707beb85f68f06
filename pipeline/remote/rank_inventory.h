#pragma once

#include "links/transport.h"
#include "pipeline/remote/control.h"

// Which device each rank has, and how much of its machine goes with it.
namespace troupe::pipeline {

/// What this process may use.
control::Hello describe_process();

/// Rank 0's knowledge of the ranks' processes.
class RankInventory {
 public:
  /// `hellos` has one for each rank.
  RankInventory(links::Topology topology, std::vector<control::Hello> hellos)
      : topology_(std::move(topology)), hellos_(std::move(hellos)) {}

  /// The GPU of each rank's place on its machine, or its only one, or else the host.
  std::vector<Device> default_devices() const;

  /// The question for each entry's rank. Throws Refusal unless the list has one entry for each rank. A
  /// running pipeline, which holds `held`, may leave out the last ranks, and keeps the devices of the others.
  std::vector<control::CapacityQuery> queries(std::vector<Device> devices, std::span<const Bytes> held);

 private:
  void check(std::span<const Device> devices, bool is_running);
  int default_threads(std::span<const Device> devices) const;
  bool share_host(std::span<const Device> devices, int one, int other) const;

  links::Topology topology_;
  std::vector<control::Hello> hellos_;
  std::vector<Device> first_devices_;
};

/// The entry with its capacity. Throws Refusal if this machine does not have it.
Device answer(const control::CapacityQuery& query);

}  // namespace troupe::pipeline
