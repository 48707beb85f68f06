#pragma once

#include <cstdint>

#include "base/immovable.h"

namespace troupe::pipeline {

/// While one lives, the planner is told other sizes for the workspaces of products and convolutions, as
/// another processor or library might ask for. Plans made meanwhile must not be run.
class OtherWorkspaces : Immovable {
 public:
  explicit OtherWorkspaces(std::uint64_t seed);
  ~OtherWorkspaces();
};

}  // namespace troupe::pipeline
