#pragma once

#include <exception>
#include <memory>
#include <string>
#include <thread>

#include "memory/counter.h"
#include "memory/stream.h"

namespace troupe::memory {

/// A queue with a worker thread, so that a host device behaves like a GPU. Later work still runs after a task
/// throws, because peers wait for it; `poll` and `synchronize` report the exception.
///
/// Waking a thread takes longer than a small transfer. So no thread waits at an event, and a brief task is
/// run by whichever thread makes it ready.
class HostStream final : public Stream {
 public:
  /// Copying this much takes about as long as waking a thread to do it.
  static constexpr std::size_t brief_bytes_max = std::size_t{64} << 10;

  struct Step {
    /// If set, the task waits until it reaches `count` or is abandoned. It is held until the task has run.
    std::shared_ptr<Counter> gate;
    std::uint64_t count = 0;
    Task task;
    bool is_brief = true;  ///< Whether any thread may run it. It then must not wait.
  };

  explicit HostStream(const std::string& name);
  ~HostStream() override;

  void enqueue(Step step);

  /// Has `listener` hear of a task's exception before any later task runs. It is set before there is work.
  void tell_failures_to(std::function<void(std::exception_ptr)> listener);

  void submit(Task task) override { enqueue({.task = std::move(task), .is_brief = false}); }
  void copy(void* destination, const void* source, std::size_t bytes) override;
  void fill_zero(void* destination, std::size_t bytes) override;
  Event record() override { return {this, submitted_}; }
  void wait(Event event) override;
  void notify(Task done) override { enqueue({.task = std::move(done)}); }
  void stamp(std::chrono::steady_clock::time_point& time) override {
    time = std::chrono::steady_clock::now();
  }
  bool poll() override;
  void synchronize() override;

 private:
  class Queue;

  std::uint64_t submitted_ = 0;
  std::shared_ptr<Queue> queue_;  ///< Other streams' threads may be running it, or waiting for it.
  std::jthread worker_;
};

}  // namespace troupe::memory
