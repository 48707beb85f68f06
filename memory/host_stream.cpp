#include "memory/host_stream.h"

#include <algorithm>
#include <utility>

#include "trace/range.h"

namespace troupe::memory {

/// While it has steps, exactly one party holds it: a thread that runs them, the counter at which the next one
/// waits, or the worker to which it has been handed.
class HostStream::Queue final : public Counter::Waiter, public std::enable_shared_from_this<Queue> {
 public:
  Counter finished;
  Counter handovers;
  std::function<void(std::exception_ptr)> listener;

  void push(Step step) {
    std::unique_lock lock{mutex_};
    incoming_.push_back(std::move(step));
    if (std::exchange(is_held_, true)) return;
    lock.unlock();
    resume();
  }

  void resume() override { run(false); }

  void work() {
    for (std::uint64_t count = 1; handovers.wait_for(count); ++count) run(true);
  }

  void throw_error() {
    const std::lock_guard lock{mutex_};
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  /// Runs steps until it lets go of the queue.
  void run(bool is_worker) {
    while (Step* step = next_step()) {
      // Once the gate has the queue, another thread may finish the step and drop its pointer.
      if (step->gate && !step->gate->reached(step->count) &&
          std::shared_ptr { step->gate } -> defer(step->count, shared_from_this())) {
        return;
      }
      if (!step->is_brief && !is_worker) return handovers.advance();
      perform(std::exchange(step->task, nullptr));
      ++next_;
      finished.advance();
    }
  }

  Step* next_step() {
    if (next_ < taken_.size()) return &taken_[next_];
    taken_.clear();
    next_ = 0;
    const std::lock_guard lock{mutex_};
    taken_.swap(incoming_);
    is_held_ = !taken_.empty();
    return is_held_ ? taken_.data() : nullptr;
  }

  void perform(const Task& task) try {
    if (task) task();
  } catch (...) {
    if (listener) listener(std::current_exception());
    const std::lock_guard lock{mutex_};
    if (!error_) error_ = std::current_exception();
  }

  // These are the holder's.
  std::vector<Step> taken_;
  std::size_t next_ = 0;

  std::mutex mutex_;
  std::vector<Step> incoming_;
  bool is_held_ = false;
  std::exception_ptr error_;
};

HostStream::HostStream(const std::string& name)
    : queue_(std::make_shared<Queue>()), worker_([queue = queue_, name] {
        trace::name_thread(name);
        queue->work();
      }) {}

HostStream::~HostStream() {
  queue_->finished.wait_for(submitted_);
  queue_->handovers.abandon();
}

void HostStream::enqueue(Step step) {
  ++submitted_;
  queue_->push(std::move(step));
}

void HostStream::tell_failures_to(std::function<void(std::exception_ptr)> listener) {
  queue_->listener = std::move(listener);
}

void HostStream::copy(void* destination, const void* source, std::size_t bytes) {
  const auto task = [=] {
    std::copy_n(static_cast<const std::byte*>(source), bytes, static_cast<std::byte*>(destination));
  };
  enqueue({.task = task, .is_brief = bytes <= brief_bytes_max});
}

void HostStream::fill_zero(void* destination, std::size_t bytes) {
  submit([=] { std::fill_n(static_cast<std::byte*>(destination), bytes, std::byte{}); });
}

void HostStream::wait(Event event) {
  if (event.position == 0) return;
  const std::shared_ptr<Queue>& other = static_cast<HostStream*>(event.stream)->queue_;
  if (!other->finished.reached(event.position)) enqueue({{other, &other->finished}, event.position});
}

bool HostStream::poll() {
  queue_->throw_error();
  return false;
}

void HostStream::synchronize() {
  queue_->finished.wait_for(submitted_);
  poll();
}

}  // namespace troupe::memory
