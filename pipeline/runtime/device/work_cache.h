#pragma once

#include <deque>
#include <map>

#include "pipeline/runtime/device/work.h"

namespace troupe::pipeline {

using Works = std::vector<std::shared_ptr<Work>>;

/// Each training step brings the commands of the one before. So the work of a step that has finished is
/// issued again, with its addresses, messages and launches as they were prepared.
class WorkCache {
 public:
  /// Work for each command of one stage, or of the caller. What `is_reusable` needs no preparing.
  Works works_for(int stage, std::vector<Command> commands);

  /// For when addresses or kernels change.
  void clear() { kept_.clear(); }

 private:
  std::map<int, std::deque<Works>> kept_;  ///< By stage, with the latest last.
};

}  // namespace troupe::pipeline
