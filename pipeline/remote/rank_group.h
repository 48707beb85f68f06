#pragma once

#include "links/progress_thread.h"
#include "pipeline/remote/follower_setup.h"
#include "pipeline/runtime/workers.h"

namespace troupe::pipeline {

class RankInventory;
class RemoteWorkers;
class ControlChannel;

/// What all ranks must have alike, such as "--lr", with this rank's value.
using SharedSettings = std::map<std::string, std::string>;

/// The model's nodes, inputs and weights. Only the first bytes of each weight are read. `files` stands for
/// what else its files say.
SharedSettings fingerprint_of(const graph::Model& model, const std::string& files);

/// The ranks that run one pipeline. Rank 0 does all that a single process would, and the others follow it.
/// Every rank makes one, and in the same order if there are several.
class RankGroup : Immovable {
 public:
  explicit RankGroup(std::shared_ptr<links::ProgressThread> progress_thread);

  /// On rank 0, it ends the others' `follow`.
  ~RankGroup();

  bool leads() const;
  const std::shared_ptr<links::ProgressThread>& progress_thread() const { return progress_thread_; }

  /// How long this rank waits for a sign of life.
  void set_timeout(std::chrono::duration<double> timeout);

  /// Waits for all ranks, at least once before the rest. Throws the same Refusal on each if their settings or
  /// versions differ.
  void agree(SharedSettings settings);

  /// All ranks call it straight after an `agree`, and each gets what rank 0 gave.
  SharedSettings share(SharedSettings settings);

  // For rank 0.

  std::vector<Device> default_devices() const;

  /// Called once, after all agreeing. The timeout is the pipeline's.
  std::shared_ptr<Peers> peers(std::chrono::duration<double> timeout);

  /// Whether some rank's `should_stop` has said so.
  bool is_asked_to_stop() const;

  // For the others.

  /// Returns when rank 0 has done. If the pipeline fails, only rank 0 says why, unless it has fallen silent:
  /// then these two throw DeviceLost.
  void follow(FollowerSetup setup, const std::function<bool()>& should_stop = {});

  /// Leaves it to rank 0 to report why this one cannot follow.
  void give_up(const std::exception_ptr& error);

 private:
  std::shared_ptr<links::ProgressThread> progress_thread_;
  std::shared_ptr<ControlChannel> channel_;
  std::unique_ptr<RankInventory> inventory_;
  std::shared_ptr<RemoteWorkers> remote_;
};

}  // namespace troupe::pipeline
