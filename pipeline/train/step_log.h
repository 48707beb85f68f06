#pragma once

#include "pipeline/train/step_runner.h"

namespace troupe::pipeline {

/// The steps since the last checkpoint, to be taken again if a device is lost. Beyond a bound on their memory
/// it forgets them all, until the next checkpoint.
class StepLog {
 public:
  struct Step {
    std::function<Examples()> batch;
    StepSettings settings;
  };

  explicit StepLog(std::int64_t first_step = 0) : first_step_(first_step) {}

  std::int64_t first_step() const { return first_step_; }

  /// Absent if any is forgotten.
  const std::optional<std::vector<Step>>& steps() const { return steps_; }

  /// `held` is what the step's function keeps of its batch.
  void add(Step step, Bytes held) {
    size_ += held + Bytes{sizeof step + step.settings.groups.size() * sizeof(kernels::Update::Group)};
    if (size_ > size_max) steps_.reset();
    if (steps_) steps_->push_back(std::move(step));
  }

  void forget() {
    if (steps_ && !steps_->empty()) steps_.reset();
  }

 private:
  static constexpr Bytes size_max = 64_MiB;

  std::int64_t first_step_;
  std::optional<std::vector<Step>> steps_{std::in_place};
  Bytes size_;
};

}  // namespace troupe::pipeline
