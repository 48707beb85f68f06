#pragma once

#include <chrono>
#include <future>
#include <memory>

#include "memory/spare_thread.h"

namespace troupe::pipeline {

struct StepResult {
  double loss = 0;  ///< Before the update.
  std::chrono::steady_clock::time_point finished;
  double accuracy = 0;          ///< Of an evaluation.
  bool has_overflowed = false;  ///< So there was no update.
};

/// A step, or a round of evaluation, that the devices have been given.
class PendingStep {
 public:
  /// The step's end makes `first_idle` ready, if nothing has before, and dismisses the spare thread.
  PendingStep(std::future<StepResult> result, std::future<void> first_idle,
              std::shared_ptr<memory::SpareThread> spare_thread)
      : result_(std::move(result)),
        first_idle_(std::move(first_idle)),
        spare_thread_(std::move(spare_thread)) {}

  /// Returns once a device has ended its passes, and so waits for the others.
  void await_idle_device() const { first_idle_.wait(); }

  /// Waits for the end. Once a device idles, this thread uses its core to help the host devices that are
  /// left.
  StepResult get() const {
    await_idle_device();
    spare_thread_->serve();
    return result_.get();
  }

 private:
  std::shared_future<StepResult> result_;
  std::shared_future<void> first_idle_;
  std::shared_ptr<memory::SpareThread> spare_thread_;
};

}  // namespace troupe::pipeline
