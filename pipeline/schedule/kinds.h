#pragma once

#include <vector>

#include "pipeline/schedule/generators.h"

/// The named schedules. Each takes a checked size with its chunks filled in, and gives the actions by
/// rank.
namespace troupe::pipeline::kinds {

using Rows = std::vector<std::vector<Action>>;

/// Stage s is on rank s mod P.
std::vector<int> looped_placement(int ranks, int chunks);
/// Stages go down the ranks and come back up.
std::vector<int> v_placement(int ranks);

// On the looped placement.
Rows breadth_first(const ScheduleSize& size);
Rows one_forward_one_backward(const ScheduleSize& size);
Rows interleaved(const ScheduleSize& size);
Rows looped_half(const ScheduleSize& size);
Rows zero_bubble_h1(const ScheduleSize& size);
Rows zero_bubble_h2(const ScheduleSize& size);

// On the V placement.
Rows zero_bubble_v(const ScheduleSize& size);
Rows dual_pipe_v(const ScheduleSize& size);
Rows v_half(const ScheduleSize& size);
Rows v_min(const ScheduleSize& size);

}  // namespace troupe::pipeline::kinds
