#include "actors/slots.h"

namespace troupe::actors {

Completion Slots::take() {
  std::unique_lock lock{mutex_};
  returned_.wait(lock, [&] { return free_ > 0 || are_withdrawn_; });

  return lend();
}

Completion Slots::borrow() {
  const std::lock_guard lock{mutex_};
  if (free_ <= -count_) fail("{} requests are in flight, and a callback cannot wait for room", 2 * count_);
  return lend();
}

void Slots::withdraw() {
  const std::lock_guard lock{mutex_};
  are_withdrawn_ = true;
  returned_.notify_all();
}

void Slots::await_all() {
  std::unique_lock lock{mutex_};
  returned_.wait(lock, [&] { return free_ == count_; });
}

Completion Slots::lend() {
  if (are_withdrawn_) throw Cancelled{"the pipeline was shut down"};
  --free_;
  return make_completion([this] {
    const std::lock_guard lock{mutex_};
    ++free_;
    returned_.notify_all();
  });
}

}  // namespace troupe::actors
