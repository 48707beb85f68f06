#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>

#include "base/immovable.h"

namespace troupe::memory {

class Stream;

/// A point in a stream: it has happened once all the work enqueued before it has.
struct Event {
  Stream* stream = nullptr;
  std::uint64_t position = 0;
};

/// A queue of work that a device runs in order. Only the thread that drives the device calls it, and no call
/// but `synchronize` waits for the device. Destroying a stream waits for its work.
class Stream : Immovable {
 public:
  using Task = std::function<void()>;

  virtual ~Stream() = default;

  /// Runs `task` where this stream's kernels are launched: later on a host stream's worker, at once for CUDA.
  virtual void submit(Task task) = 0;

  /// Each side is this device's memory or its staging memory.
  virtual void copy(void* destination, const void* source, std::size_t bytes) = 0;
  virtual void fill_zero(void* destination, std::size_t bytes) = 0;

  virtual Event record() = 0;

  /// Holds later work back until an event of another stream of this device has happened.
  virtual void wait(Event event) = 0;

  /// Calls `done` once the work enqueued so far has finished: on the host at once, by whichever thread gets
  /// there; on a GPU from `poll`.
  virtual void notify(Task done) = 0;

  /// From within a task given to `submit`: sets `time` to when the device gets to this point, by the time
  /// that any later notification is delivered.
  virtual void stamp(std::chrono::steady_clock::time_point& time) = 0;

  /// Delivers due notifications, and throws if the device has failed. Returns whether to poll again.
  virtual bool poll() = 0;

  /// Waits for the work enqueued so far and delivers its notifications. Throws if any of it failed.
  virtual void synchronize() = 0;
};

}  // namespace troupe::memory
