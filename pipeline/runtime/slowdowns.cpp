#include "pipeline/runtime/slowdowns.h"

#include <array>
#include <limits>

namespace troupe::pipeline {
namespace {

/// The patience is divided into this many windows, and a device must lag in every one.
constexpr std::size_t window_count = 5;
constexpr double lag_min = 1.2;

/// The times of a device with less of the work than this are mostly overhead.
constexpr double telling_share_min = 0.25;

double seconds_of(actors::Duration duration) { return std::chrono::duration<double>{duration}.count(); }

std::vector<StageTimes> times_by_device(const Statistics& statistics) {
  std::vector<StageTimes> times(statistics.plan->devices.size());
  for (const StageReport& report : statistics.stages) {
    StageTimes& sum = times[statistics.plan->rank_of(report.stage)];
    sum.busy += report.busy;
    sum.planned_seconds += report.planned_seconds;
  }
  return times;
}

}  // namespace

std::optional<SlowdownDetector::Factors> SlowdownDetector::observe(const Statistics& statistics) {
  if (patience_.count() <= 0) return std::nullopt;
  const std::vector<StageTimes> totals = times_by_device(statistics);
  window_start_.resize(totals.size());
  tolerated_.resize(totals.size(), 1);

  std::vector<StageTimes> window;
  for (auto start = window_start_.begin(); const StageTimes& total : totals) {
    window.push_back({total.busy - start->busy, {}, total.planned_seconds - start->planned_seconds});
    ++start;
  }
  if (std::ranges::max(window, {}, &StageTimes::busy).busy < patience_ / window_count) return std::nullopt;
  window_start_ = totals;
  windows_.push_back(factors_of(window));
  if (windows_.size() > window_count) windows_.pop_front();
  return windows_.size() == window_count ? verdict() : std::nullopt;
}

SlowdownDetector::Factors SlowdownDetector::factors_of(const std::vector<StageTimes>& window) const {
  const double busiest = seconds_of(std::ranges::max(window, {}, &StageTimes::busy).busy);
  const double largest = std::ranges::max(window, {}, &StageTimes::planned_seconds).planned_seconds;
  Factors factors(window.size());
  double best = std::numeric_limits<double>::infinity();
  for (std::size_t rank = 0; rank < window.size(); ++rank) {
    const double busy = seconds_of(window[rank].busy);
    const double planned = window[rank].planned_seconds;
    if (busy <= 0 || planned <= 0 || std::max(busy / busiest, planned / largest) < telling_share_min)
      continue;
    best = std::min(best, factors[rank] = busy / planned / tolerated_[rank]);
  }
  for (double& factor : factors) factor = std::max(1.0, factor / best);
  return factors;
}

std::optional<SlowdownDetector::Factors> SlowdownDetector::verdict() const {
  Factors factors = tolerated_;
  bool lags = false;
  for (std::size_t rank = 0; rank < factors.size(); ++rank) {
    std::array<double, window_count> seen{};
    std::ranges::transform(windows_, seen.begin(), [rank](const Factors& window) { return window[rank]; });
    std::ranges::sort(seen);
    lags = lags || seen.front() > lag_min;
    factors[rank] *= seen[window_count / 2];
  }
  return lags ? std::optional{factors} : std::nullopt;
}

void SlowdownDetector::tolerate(Factors factors) {
  tolerated_ = std::move(factors);
  windows_.clear();
}

void SlowdownDetector::restart() { *this = SlowdownDetector{patience_}; }

}  // namespace troupe::pipeline
