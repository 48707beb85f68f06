#pragma once

#include <atomic>
#include <chrono>
#include <variant>

#include "links/link.h"
#include "pipeline/runtime/device/command.h"

namespace troupe::pipeline {

/// The memory that a piece of work touches.
struct Accesses {
  std::vector<std::span<const std::byte>> reads;
  std::vector<std::span<const std::byte>> writes;
};

/// When work ran on its device.
struct Interval {
  std::chrono::steady_clock::time_point start;
  std::chrono::steady_clock::time_point end;
};

/// A command with all of its addresses known. It stays where it is until the device has done it, so its
/// functions can refer to the command, and are small enough to need no allocation.
struct Work {
  using Launch = std::function<void(memory::Stream&, const Command&)>;

  /// A launch that has to wait for the device midway. It is called until it returns true.
  struct LaunchInParts {
    std::function<bool(memory::Stream&)> resume;
  };

  struct Send {
    int worker = 0;
    links::Message message;
  };

  struct Receive {
    int worker = 0;
    links::Message message;
  };

  explicit Work(Command given) : command(std::move(given)) {}

  /// Lets the batch complete. Any thread may get to call it.
  void finish(Interval interval) {
    if (finished) finished(*this, interval);
    if (!is_reusable) finished = nullptr;
    if (other_half) std::exchange(other_half, nullptr)->finish(interval);
    payload.clear();
    const std::shared_ptr<const InFlightBatch> last_hold = std::move(command.batch);
    is_finished.store(true, std::memory_order_release);
  }

  Command command;
  Accesses accesses;
  std::variant<Launch, LaunchInParts, Send, Receive> action;
  std::vector<Tensor> payload;  ///< What the caller sends.

  /// Names it for the device's own thread, under which the stream may let go of the batch at any moment.
  std::shared_ptr<const TraceContext> trace_context;

  /// Optional. Work that has none is not timed.
  std::function<void(const Work&, Interval)> finished;
  std::chrono::steady_clock::time_point received;

  std::shared_ptr<Work> other_half;  ///< The receive, if this sends within a worker or in a swap.

  /// Whether it is prepared, and in a way that suits the same command in any batch.
  bool is_reusable = false;
  std::atomic<bool> is_finished = false;
};

}  // namespace troupe::pipeline
