#include "pipeline/runtime/stuck_stages.h"

#include <atomic>
#include <thread>
#include <utility>

#include "troupe/error.h"

namespace troupe::pipeline {
namespace {

std::atomic<int> stuck_count = 0;

}  // namespace

void leave_behind(std::function<void()> wait_and_free) {
  ++stuck_count;
  std::thread{[wait_and_free = std::move(wait_and_free)]() mutable {
    std::exchange(wait_and_free, nullptr)();
    --stuck_count;
  }}.detach();
}

}  // namespace troupe::pipeline

bool troupe::has_stuck_stages() { return pipeline::stuck_count > 0; }
