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

// A sleeper shows what it awaits before it looks at the count, and a waker changes the count before it looks
// at what is awaited. All four steps are sequentially consistent, so at least one of the two sees the other.
void Counter::wake_sleepers() {
  while (is_over(least_awaited_)) {
    const std::optional<Deferred> due = take_due();
    if (!due) return;
    due->waiter ? due->waiter->resume() : changed_.notify_all();
  }
}

std::optional<Counter::Deferred> Counter::take_due() {
  const std::lock_guard lock{mutex_};
  std::optional<Deferred> due;
  const auto found = std::ranges::find_if(deferred_, [&](const Deferred& one) { return is_over(one.count); });
  if (found != deferred_.end()) {
    due = std::move(*found);
    deferred_.erase(found);
  }
  least_awaited_ =
      deferred_.empty() ? none : std::ranges::min_element(deferred_, {}, &Deferred::count)->count;
  return due;
}

/// Under the mutex.
bool Counter::enlist(Deferred deferred) {
  least_awaited_ = std::min(least_awaited_.load(), deferred.count);
  if (is_over(deferred.count)) return false;
  deferred_.push_back(std::move(deferred));
  return true;
}

bool Counter::defer(std::uint64_t count, std::shared_ptr<Waiter> waiter) {
  const std::lock_guard lock{mutex_};
  return enlist({count, std::move(waiter)});
}

bool Counter::wait_for(std::uint64_t count, std::chrono::microseconds poll_time) {
  const auto over = [&] { return is_over(count); };
  if (over()) return !abandoned();

  // Polling must not yield: behind a busy thread, one that yields waits out a time slice of milliseconds,
  // while one that sleeps runs as soon as it is woken. Polling for a thread that shares this core would only
  // keep that thread from running.
  if (advancing_core_.load(std::memory_order_relaxed) == sched_getcpu()) poll_time = {};
  const auto deadline = std::chrono::steady_clock::now() + poll_time;
  while (!over() && std::chrono::steady_clock::now() < deadline) {
  }

  if (!over()) {
    std::unique_lock lock{mutex_};
    if (enlist({count})) changed_.wait(lock, over);
  }
  return !abandoned();
}

}  // namespace troupe::memory
