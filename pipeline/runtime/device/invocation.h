#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "base/immovable.h"
#include "memory/spare_thread.h"
#include "pipeline/runtime/device/trace_context.h"
#include "troupe/error.h"
#include "troupe/tensor.h"

namespace troupe::pipeline {

/// The caller's side of a request or a training step.
class Invocation : Immovable {
 public:
  virtual ~Invocation() = default;

  /// Each of these two is called by one thread at a time, and in turn for each replica's micro-batches. If
  /// one throws, the invocation fails.
  virtual Tensor input(std::int64_t micro_batch, const std::string& name) = 0;
  virtual void output(std::int64_t micro_batch, const std::string& name,
                      std::span<const std::byte> bytes) = 0;

  /// Where a micro-batch's input or output lies, if that is on its stage's own GPU. The stage then copies it,
  /// and neither function above is called for it. Any thread may ask.
  virtual std::byte* resident_input(std::int64_t /*micro_batch*/, const std::string& /*name*/) const {
    return nullptr;
  }
  virtual std::byte* resident_output(std::int64_t /*micro_batch*/, const std::string& /*name*/) const {
    return nullptr;
  }

  /// Where a micro-batch's input lies in host memory, if it stays there unchanged until the invocation ends.
  /// A host stage may then read it in place. Any thread may ask.
  virtual std::byte* lasting_input(std::int64_t /*micro_batch*/, const std::string& /*name*/) const {
    return nullptr;
  }

  /// A device of this process has ended a step's passes. Any thread may call it, and it does not wait.
  virtual void passes_ended() {}

  /// For host stages to share products with, or null. Any thread may ask.
  virtual memory::SpareThread* spare_thread() { return nullptr; }

  /// Called exactly once, by the scheduler, so it neither waits nor throws.
  virtual void finish(std::exception_ptr error) = 0;

  /// Any thread may call it, and the first error counts. What has been admitted still makes its transfers,
  /// since other devices wait for them, but computes no more.
  void fail(std::exception_ptr error) {
    const std::lock_guard lock{mutex_};
    if (!failed_.exchange(true)) failed(error_ = std::move(error));
  }

  /// Work is skipped only where this is asked, so a deadline needs no timer.
  bool has_failed() {
    if (!failed_ && deadline && std::chrono::steady_clock::now() >= *deadline) {
      fail(std::make_exception_ptr(DeadlineExceeded{"the request's deadline has passed"}));
    }
    return failed_;
  }

  std::exception_ptr error() const {
    const std::lock_guard lock{mutex_};
    return error_;
  }

  const std::shared_ptr<TraceContext> trace_context = std::make_shared<TraceContext>();
  std::optional<std::chrono::steady_clock::time_point> deadline;
  std::shared_ptr<void> lifetime;  ///< Holds its NVTX range open.
  std::mutex input_mutex;
  std::mutex output_mutex;

 private:
  /// Hears of the first error, on the thread that brought it.
  virtual void failed(const std::exception_ptr& /*error*/) {}

  mutable std::mutex mutex_;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
};

}  // namespace troupe::pipeline
