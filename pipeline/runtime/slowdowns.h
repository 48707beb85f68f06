#pragma once

#include <deque>
#include <optional>

#include "pipeline/runtime/stage/statistics.h"

namespace troupe::pipeline {

/// Tells a device that stays slower than planned from noise. It goes by the stages' own times and by no
/// clock, so a pipeline that stands idle is not judged.
class SlowdownDetector {
 public:
  /// By device: how many times longer than planned its work takes, compared with the device that does best.
  using Factors = std::vector<double>;

  /// A device must lag throughout this much work. 0 never finds one.
  explicit SlowdownDetector(std::chrono::duration<double> patience) : patience_(patience) {}

  /// All statistics between two restarts are of one plan.
  std::optional<Factors> observe(const Statistics& statistics);

  /// Nothing can be done about these, so only a further change counts.
  void tolerate(Factors factors);

  void restart();
  void double_patience() { patience_ *= 2; }

 private:
  Factors factors_of(const std::vector<StageTimes>& window) const;
  std::optional<Factors> verdict() const;

  std::chrono::duration<double> patience_;
  std::vector<StageTimes> window_start_;  ///< By device.
  Factors tolerated_;
  std::deque<Factors> windows_;  ///< The latest, each beyond what is tolerated.
};

}  // namespace troupe::pipeline
