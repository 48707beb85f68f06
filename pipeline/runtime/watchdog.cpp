#include "pipeline/runtime/watchdog.h"

#include <fmt/ranges.h>

namespace troupe::pipeline {

actors::Duration Watchdog::period() const {
  constexpr std::chrono::duration<double> longest = std::chrono::years{1};
  return std::chrono::duration_cast<actors::Duration>(std::min(timeout_, longest) / checks_per_timeout);
}

bool Watchdog::begin_probe(const WorkerMap& worker_map) {
  constexpr int unanswered_max = 64;  // Far from filling a mailbox.
  if (std::ranges::any_of(
          known_, [](const auto& worker) { return worker.second.unanswered_count >= unanswered_max; }))
    return false;
  for (int worker = 0; worker < worker_map.count(); ++worker) ++known_[worker].unanswered_count;
  return true;
}

void Watchdog::note(Progress progress) {
  Known& known = known_[progress.worker];
  if (progress.finished_count != known.progress.finished_count) reset();
  known = {std::move(progress)};
}

std::exception_ptr Watchdog::check(const Plan& plan, const WorkerMap& worker_map, bool is_in_barrier) {
  const auto limit =
      is_in_barrier ? std::max<std::chrono::duration<double>>(timeout_, device_patience) : timeout_;
  if (static_cast<double>(++quiet_count_) <= checks_per_timeout * (limit / timeout_)) return nullptr;
  return std::make_exception_ptr(DeviceLost{
      fmt::format("the pipeline has stalled{}: nothing finished for {:g} s; if its work is just that "
                  "slow, raise the timeout{}",
                  is_in_barrier ? " while loading, moving or saving its state" : "", limit.count(),
                  describe_waits(plan, worker_map))});
}

std::string Watchdog::describe_waits(const Plan& plan, const WorkerMap& worker_map) {
  std::map<int, std::vector<int>> stages_of_worker;
  for (int stage = 0; stage < plan.stage_count(); ++stage)
    stages_of_worker[worker_map.of_stage(stage)].push_back(stage);
  std::string lines;
  for (int worker = 0; worker < worker_map.count(); ++worker) {
    const std::vector<int>& stages = stages_of_worker[worker];
    const auto& [progress, unanswered_count] = known_[worker];
    lines += "\n  ";
    if (!stages.empty())
      lines += fmt::format("stage{} {} on ", stages.size() > 1 ? "s" : "", fmt::join(stages, ", "));
    lines += fmt::format("{}: {}", worker_map.name(worker),
                         unanswered_count > 0     ? "in a call that has not returned"
                         : progress.doing.empty() ? "nothing under way"
                                                  : "waiting to finish " + progress.doing);
  }
  return lines;
}

}  // namespace troupe::pipeline
