#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

namespace troupe::memory {

/// A count that only grows, and that threads wait on. What a thread wrote before it advanced the count is
/// visible to those that saw the new value. It must outlive every call, so its threads share its ownership.
class Counter {
 public:
  /// Waits with no thread of its own.
  class Waiter {
   public:
    virtual ~Waiter() = default;
    virtual void resume() = 0;
  };

  void advance();

  /// Ends every wait, now and later.
  void abandon();

  bool abandoned() const { return abandoned_; }
  bool reached(std::uint64_t count) const { return count_ >= count; }

  /// Polls, by default for about as long as waking a sleeper takes, and then sleeps. Returns false once the
  /// counter is abandoned.
  bool wait_for(std::uint64_t count, std::chrono::microseconds poll_time = std::chrono::microseconds{10});

  /// Has the thread that ends the wait resume the waiter. Returns false, and keeps nothing, if it is over.
  bool defer(std::uint64_t count, std::shared_ptr<Waiter> waiter);

 private:
  static constexpr std::uint64_t none = UINT64_MAX;

  struct Deferred {
    std::uint64_t count = 0;
    std::shared_ptr<Waiter> waiter;  ///< Null for a thread that sleeps.
  };

  bool is_over(std::uint64_t count) const { return reached(count) || abandoned(); }
  bool enlist(Deferred deferred);
  std::optional<Deferred> take_due();
  void wake_sleepers();

  std::atomic<std::uint64_t> count_ = 0;
  std::atomic<bool> abandoned_ = false;
  std::atomic<int> advancing_core_ = -1;
  std::atomic<std::uint64_t> least_awaited_ = none;  ///< By any thread or waiter.
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Deferred> deferred_;
};

}  // namespace troupe::memory
