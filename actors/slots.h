#pragma once

#include <condition_variable>
#include <mutex>

#include "actors/actor.h"

namespace troupe::actors {

/// Back-pressure: holding a slot is the permission to send. It must outlive the slots that it gives out.
class Slots : Immovable {
 public:
  explicit Slots(int count) : count_(count), free_(count) {}

  /// Waits until one is free. Throws Cancelled once they have been withdrawn.
  Completion take();

  /// For a thread that slots come back through, which would wait for itself. It overdraws, by at most as many
  /// again, and throws beyond that.
  Completion borrow();

  /// From now on, nobody gets one.
  void withdraw();

  /// Waits until all have come back.
  void await_all();

 private:
  Completion lend();

  const int count_;
  std::mutex mutex_;
  std::condition_variable returned_;
  int free_;
  bool are_withdrawn_ = false;
};

}  // namespace troupe::actors
