#pragma once

#include <mutex>

#include "pipeline/runtime/device/stream_queue.h"
#include "pipeline/runtime/stage/statistics.h"

namespace troupe::pipeline {

/// Adds up a stage's times. A stream's thread notes them, and the actor's reads them.
class Stopwatch {
 public:
  using Time = std::chrono::steady_clock::time_point;

  void note(Time received, Interval ran, double planned_seconds) {
    const std::lock_guard lock{mutex_};
    times_.busy += ran.end - ran.start;
    times_.waiting += ran.start - std::min(ran.start, std::max(received, last_end_));
    times_.planned_seconds += planned_seconds;
    last_end_ = ran.end;
  }

  StageTimes read() const {
    const std::lock_guard lock{mutex_};
    return times_;
  }

 private:
  mutable std::mutex mutex_;
  StageTimes times_;
  Time last_end_;
};

}  // namespace troupe::pipeline
