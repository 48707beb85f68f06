#pragma once

#include "pipeline/runtime/device/device_actor.h"

namespace troupe::pipeline {

/// How long devices are given, at least, to get ready. Once the pipeline has failed, it is all that they get.
inline constexpr std::chrono::seconds device_patience{3};

/// Tells a stall from slow work, by whether any worker finishes anything between probes.
class Watchdog {
 public:
  explicit Watchdog(std::chrono::duration<double> timeout) : timeout_(timeout) {}

  /// How often to probe and to call `check`.
  actors::Duration period() const;

  /// Notes that every worker is about to be probed. It declines if one is far behind with its answers.
  bool begin_probe(const WorkerMap& worker_map);

  void note(Progress progress);
  void reset() { quiet_count_ = 0; }
  void forget_workers() { known_.clear(); }

  /// Gives an error once a timeout has passed with no progress.
  std::exception_ptr check(const Plan& plan, const WorkerMap& worker_map, bool is_in_barrier);

  /// A line for each worker, on what its stages were waiting for when it was last probed.
  std::string describe_waits(const Plan& plan, const WorkerMap& worker_map);

 private:
  static constexpr int checks_per_timeout = 4;

  struct Known {
    Progress progress;
    int unanswered_count = 0;
  };

  std::chrono::duration<double> timeout_;
  std::map<int, Known> known_;
  std::int64_t quiet_count_ = 0;
};

}  // namespace troupe::pipeline
