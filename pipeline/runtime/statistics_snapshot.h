#pragma once

#include <mutex>

#include "pipeline/runtime/stage/statistics.h"

namespace troupe::pipeline {

/// Where the scheduler posts its statistics, so that reading them never waits for its mailbox.
class StatisticsSnapshot {
 public:
  void write(const auto& change) {
    const std::lock_guard lock{mutex_};
    change(statistics_);
  }

  Statistics read() const {
    const std::lock_guard lock{mutex_};
    return statistics_;
  }

 private:
  mutable std::mutex mutex_;
  Statistics statistics_;
};

}  // namespace troupe::pipeline
