#pragma once

#include "pipeline/remote/control_channel.h"
#include "pipeline/remote/follower_setup.h"

namespace troupe::pipeline {

/// Runs this rank's device and stages by rank 0's messages, until it leaves. It decides nothing, and its
/// errors go to rank 0. `should_stop` is asked now and then, and passed on once it is true.
void follow_rank_zero(ControlChannel& channel, FollowerSetup setup, const std::function<bool()>& should_stop);

}  // namespace troupe::pipeline
