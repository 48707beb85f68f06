#include "pipeline/run/wavefront.h"

namespace troupe::pipeline {
namespace {

/// The most stages that a transfer goes forward by. The caller is taken to be at both ends.
int longest_leap(const Program& program) {
  const int last = static_cast<int>(program.tasks_of_stage.size()) - 1;
  int longest = 0;
  for (const Transfer& transfer : program.transfers) {
    const int from = transfer.from == caller ? 0 : transfer.from;
    longest = std::max(longest, (transfer.to == caller ? last : transfer.to) - from);
  }
  return longest;
}

}  // namespace

void Wavefront::flush(Crew& crew) {
  while (!riders_.empty()) tick(std::nullopt, crew);
}

// A value that skips stages is received only after all that its receiver was told to send before. So of
// micro-batches that went on alone, just two can be within its leap, and more gain by waiting for company.
void Wavefront::coast(std::size_t flight_count, Crew& crew) {
  while (!riders_.empty()) {
    const int leap = longest_leap(*riders_.back().second.part->program);
    const auto ahead = static_cast<int>(flight_count - riders_.size());
    if (leap > 1 && ahead * (leap + 1) >= 2 * crew.plan().stage_count()) return;
    tick(std::nullopt, crew);
  }
}

void Wavefront::tick(std::optional<Rider> newcomer, Crew& crew) {
  if (newcomer) riders_.emplace_front(-1, *std::move(newcomer));
  const auto forward_of = [](const Rider& rider, int stage) {
    return rider.part->program->tasks_of_stage[stage].front();
  };
  for (const auto& [stage, rider] : riders_) {
    if (stage >= 0) crew.assign({Item::Kind::task, forward_of(rider, stage)}, rider.part, rider.flight);
  }
  const int stage_count = crew.plan().stage_count();
  for (auto& [stage, rider] : riders_) {
    const std::vector<Task>& tasks = rider.part->program->tasks;
    std::vector<int> transfers = stage >= 0 ? tasks[forward_of(rider, stage)].sends : std::vector<int>{};
    if (++stage < stage_count) {
      if (const std::optional<int> feed = tasks[forward_of(rider, stage)].feed)
        transfers.insert(transfers.begin(), *feed);
    }
    for (const int transfer : transfers)
      crew.assign({Item::Kind::transfer, transfer}, rider.part, rider.flight);
  }
  if (!riders_.empty() && riders_.back().first == stage_count) riders_.pop_back();
}

}  // namespace troupe::pipeline
