#pragma once

#include <atomic>
#include <cfenv>
#include <cstdint>
#include <functional>

#include "base/immovable.h"
#include "memory/counter.h"

namespace troupe::memory {

/// A thread that would otherwise wait, and takes work off one busy thread at a time. Which of the two does an
/// item must change no result.
class SpareThread : Immovable {
 public:
  /// Does the items from `first` to `end`. It must not throw.
  using Body = std::function<void(std::int64_t first, std::int64_t end, bool is_spare)>;

  /// Makes the calling thread the spare one, until `dismiss`. One thread at a time calls it.
  void serve();

  /// Ends `serve`, now and later. Any thread may call it.
  void dismiss() { offers_.abandon(); }

  bool is_free() const { return state_.load(std::memory_order_relaxed) == State::free; }

  /// Returns when all items are done. It waits only for those that the spare thread has begun.
  void share(std::int64_t items, const Body& body);

 private:
  enum class State : std::uint8_t { absent, free, claimed, offered, working };

  struct Job {
    const Body& body;
    std::int64_t items;
    std::atomic<std::int64_t> taken = 0;
    std::fenv_t environment{};  ///< The busy thread's, since a user's thread may flush denormals.

    void perform(bool is_spare);
  };

  bool change(State from, State to) { return state_.compare_exchange_strong(from, to); }

  std::atomic<State> state_ = State::absent;
  Counter offers_;
  Counter finished_;  ///< Jobs that the spare thread has joined and left.

  // These are written by the thread that has the claim.
  Job* job_ = nullptr;
  std::uint64_t joined_count_ = 0;
};

}  // namespace troupe::memory
