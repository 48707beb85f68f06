#pragma once

#include <functional>

// What is left of a failed pipeline whose stage has not returned. A thread cannot be made to stop, and its
// memory must stay for as long as it might be used.
namespace troupe::pipeline {

/// Runs `wait_and_free` on a thread that nobody waits for. See has_stuck_stages.
void leave_behind(std::function<void()> wait_and_free);

}  // namespace troupe::pipeline
