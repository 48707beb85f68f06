#include "memory/counter.h"

#include <sched.h>

#include <algorithm>
#include <chrono>

namespace troupe::memory {

void Counter::advance() {
  advancing_core_.store(sched_getcpu(), std::memory_order_relaxed);
  ++count_;
  wake_sleepers();
}

void Counter::abandon() {
  abandoned_ = true;
  wake_sleepers();
}

// A sleeper counts itself before it looks at the count, and a waker changes the count before it looks for
// sleepers. All four steps are sequentially consistent, so at least one of the two sees the other.
void Counter::wake_sleepers() {
  while (sleepers_ > 0) {
    const std::shared_ptr<Waiter> waiter = take_due_waiter();
    changed_.notify_all();
    if (!waiter) return;
    waiter->resume();
  }
}

std::shared_ptr<Counter::Waiter> Counter::take_due_waiter() {
  const std::lock_guard lock{mutex_};
  const auto due = std::ranges::find_if(deferred_, [&](const Deferred& one) { return is_over(one.count); });
  if (due == deferred_.end()) return nullptr;
  std::shared_ptr<Waiter> waiter = std::move(due->waiter);
  deferred_.erase(due);
  --sleepers_;
  return waiter;
}

bool Counter::defer(std::uint64_t count, std::shared_ptr<Waiter> waiter) {
  const std::lock_guard lock{mutex_};
  ++sleepers_;
  if (is_over(count)) {
    --sleepers_;
    return false;
  }
  deferred_.push_back({count, std::move(waiter)});
  return true;
}

bool Counter::wait_for(std::uint64_t count) {
  const auto over = [&] { return is_over(count); };
  if (over()) return !abandoned();

  // Polls for about as long as waking a sleeper takes. It must not yield: behind a busy thread, one that
  // yields waits out a time slice of milliseconds, while one that sleeps runs as soon as it is woken.
  // Polling for a thread that shares this core would only keep that thread from running.
  const bool shares_core = advancing_core_.load(std::memory_order_relaxed) == sched_getcpu();
  const std::chrono::microseconds poll_time{shares_core ? 0 : 10};
  const auto deadline = std::chrono::steady_clock::now() + poll_time;
  while (!over() && std::chrono::steady_clock::now() < deadline) {
  }

  if (!over()) {
    std::unique_lock lock{mutex_};
    ++sleepers_;
    changed_.wait(lock, over);
    --sleepers_;
  }
  return !abandoned();
}

}  // namespace troupe::memory
