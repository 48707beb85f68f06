#pragma once

#include "pipeline/plan/planner_hints.h"
#include "pipeline/runtime/stage/statistics.h"

namespace troupe::pipeline {

/// Which devices of a plan are left after a failure.
class Survivors {
 public:
  /// `present` may be a later plan than the one that failed.
  Survivors(const Statistics& failed, Plan present);

  /// The names of the others. It is empty if no device is to blame.
  const std::vector<std::string>& lost() const { return lost_; }

  /// In the order in which to try them: the replicas that are whole, and then all as one pipeline.
  std::vector<Allotment> allotments() const;

 private:
  Allotment allot(const std::function<bool(int rank)>& takes) const;

  Plan present_;
  std::vector<bool> is_lost_;  ///< By rank.
  std::vector<std::string> lost_;
};

}  // namespace troupe::pipeline
