#pragma once

#include "pipeline/remote/rank_group.h"
#include "troupe/pipeline_options.h"
#include "troupe/training_options.h"

namespace troupe::pipeline {

/// A job's place among the ranks of its options, if those are several.
class Membership {
 public:
  enum class Part : std::uint8_t { leader, follower };

  /// Waits for the other ranks. Throws Refusal if they disagree, or if the part is not this rank's.
  /// `training` is null for inference.
  Membership(Part part, const graph::Model& model, const PipelineOptions& options,
             const TrainingOptions* training);

  /// All ranks call it, and get what `read` gives on rank 0. `ranks` may be null.
  static SharedSettings from_rank_zero(const Ranks* ranks, const std::function<SharedSettings()>& read);

  /// Null for a single process.
  const std::shared_ptr<Peers>& peers() const { return peers_; }

  /// An empty list becomes each rank's own device.
  std::vector<Device> or_default(std::vector<Device> devices) const {
    return group_ && devices.empty() ? group_->default_devices() : std::move(devices);
  }

  bool is_asked_to_stop() const { return group_ && group_->is_asked_to_stop(); }

  /// Runs this rank's stages until rank 0 has done, and leaves it to report any error, also one from
  /// `set_up`.
  void follow(const std::function<FollowerSetup()>& set_up,
              const std::function<bool()>& should_stop = {}) const;

 private:
  std::unique_ptr<RankGroup> group_;
  std::shared_ptr<Peers> peers_;
};

}  // namespace troupe::pipeline
