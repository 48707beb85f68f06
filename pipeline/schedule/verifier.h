#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "pipeline/schedule/schedule.h"

namespace troupe::pipeline {

/// Says where the user wrote `actions[rank][index]`.
using Locate = std::function<std::string(int rank, std::size_t index)>;

/// Refuses a schedule that misses or repeats an action, runs one on the wrong rank or before its stage is
/// ready for it, or deadlocks. A deadlock is reported as its cycle of waits.
///
/// Sends may block until they are received. If ranks issue their transfers in `global_order`, the earliest
/// unfinished one always heads the queues of both its ranks, so such a cycle is the only way to deadlock.
void verify(const Schedule& schedule, const Locate& locate = {});

/// Verifies, and gives the proof: an order in which one thread could run all ranks.
std::vector<Action> verified_order(const Schedule& schedule, const Locate& locate = {});

}  // namespace troupe::pipeline
