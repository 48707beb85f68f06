#include "pipeline/schedule/verifier.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "base/errors.h"
#include "pipeline/schedule/dependencies.h"

namespace troupe::pipeline {
namespace {

/// The passes that each stage has run, as they were written: B or I.
using Passes = ActionTable<std::optional<Pass>>;

/// What is wrong with running `action` on `rank` after the passes in `seen`, if anything.
std::optional<std::string> fault_of(const Action& action, int rank, const Schedule& schedule,
                                    const Passes& seen) {
  const auto [stage, pass, micro_batch] = action;
  if (stage < 0 || stage >= schedule.stage_count()) {
    return fmt::format("is out of range: the stages are 0 to {}", schedule.stage_count() - 1);
  }
  if (micro_batch < 0 || micro_batch >= schedule.micro_batch_count) {
    return fmt::format("is out of range: the micro-batches are 0 to {}", schedule.micro_batch_count - 1);
  }
  if (schedule.rank_of_stage[stage] != rank) {
    return fmt::format("is on rank {}, but stage {} is on rank {}", rank, stage,
                       schedule.rank_of_stage[stage]);
  }
  if (const auto earlier = seen[action]) {
    return fmt::format("repeats the work of {}", to_string({stage, *earlier, micro_batch}));
  }
  if (pass == Pass::forward) return std::nullopt;
  const Action needed{stage, pass == Pass::weight_gradient ? Pass::input_gradient : Pass::forward,
                      micro_batch};
  if (!seen[needed]) return fmt::format("needs {} before it", to_string(needed));
  if (seen[needed] == Pass::backward) {
    return fmt::format("repeats the work of {}", to_string({stage, Pass::backward, micro_batch}));
  }
  return std::nullopt;
}

Passes check_each_action(const Schedule& schedule, const Locate& locate) {
  Passes seen(schedule.stage_count(), schedule.micro_batch_count);
  for (int rank = 0; rank < schedule.rank_count(); ++rank) {
    for (std::size_t index = 0; const Action& action : schedule.actions[rank]) {
      if (const auto fault = fault_of(action, rank, schedule, seen)) {
        refuse("{}: {}: {} {}", schedule.name, locate ? locate(rank, index) : fmt::format("rank {}", rank),
               to_string(action), *fault);
      }
      seen[action] = action.pass;
      ++index;
    }
  }
  return seen;
}

void check_complete(const Schedule& schedule, const Passes& seen) {
  const bool trains = schedule.has_backward();
  for (int stage = 0; stage < schedule.stage_count(); ++stage) {
    for (int micro_batch = 0; micro_batch < schedule.micro_batch_count; ++micro_batch) {
      const auto require = [&](Pass pass) {
        const Action action{stage, pass, micro_batch};
        if (!seen[action]) refuse("{}: {} is missing", schedule.name, to_string(action));
        return *seen[action];
      };
      require(Pass::forward);
      if (trains && require(Pass::backward) == Pass::input_gradient) require(Pass::weight_gradient);
    }
  }
}

/// Each stuck rank waits for one action, which is on a stuck rank. Following those waits must close a cycle.
[[noreturn]] void refuse_deadlock(const Schedule& schedule, const Passes& seen,
                                  const std::vector<std::size_t>& next, int stuck_rank) {
  const auto head_of = [&](int rank) { return schedule.actions[rank][next[rank]]; };
  const auto awaited_by = [&](int rank) {
    Action awaited = *input_of(head_of(rank), schedule.stage_count());
    awaited.pass = *seen[awaited];
    return awaited;
  };
  std::vector<int> path;
  int rank = stuck_rank;
  for (; std::ranges::find(path, rank) == path.end(); rank = schedule.rank_of_stage[awaited_by(rank).stage]) {
    path.push_back(rank);
  }
  path.erase(path.begin(), std::ranges::find(path, rank));

  std::string cycle = to_string(head_of(rank));
  for (const int waiter : path) {
    const Action awaited = awaited_by(waiter);
    const int holder = schedule.rank_of_stage[awaited.stage];
    cycle += fmt::format("{} waits for {}", waiter == rank ? "" : ", which", to_string(awaited));
    if (awaited != head_of(holder)) {
      cycle += fmt::format(", which rank {} runs after {}", holder, to_string(head_of(holder)));
    }
  }
  refuse("{}: deadlock: {}", schedule.name, cycle);
}

/// Runs each rank until it has to wait, and again when what it waits for has run.
std::vector<Action> run_to_end(const Schedule& schedule, const Passes& seen) {
  struct Progress {
    bool done = false;
    bool awaited = false;
  };
  ActionTable<Progress> progress(schedule.stage_count(), schedule.micro_batch_count);
  std::vector<std::size_t> next(schedule.rank_count());
  std::vector<int> runnable(schedule.rank_count());
  std::iota(runnable.begin(), runnable.end(), 0);
  std::vector<Action> order;
  while (!runnable.empty()) {
    const int rank = runnable.back();
    runnable.pop_back();
    for (const auto& row = schedule.actions[rank]; next[rank] < row.size(); ++next[rank]) {
      const Action& action = row[next[rank]];
      if (const auto input = input_of(action, schedule.stage_count()); input && !progress[*input].done) {
        progress[*input].awaited = true;
        break;
      }
      order.push_back(action);
      progress[action].done = true;
      if (progress[action].awaited) {
        runnable.push_back(schedule.rank_of_stage[*reading_stage(action, schedule.stage_count())]);
      }
    }
  }
  for (int rank = 0; rank < schedule.rank_count(); ++rank) {
    if (next[rank] < schedule.actions[rank].size()) refuse_deadlock(schedule, seen, next, rank);
  }
  return order;
}

}  // namespace

std::vector<Action> verified_order(const Schedule& schedule, const Locate& locate) {
  check_size(schedule.rank_count(), schedule.stage_count(), schedule.micro_batch_count);
  const Passes seen = check_each_action(schedule, locate);
  check_complete(schedule, seen);
  return run_to_end(schedule, seen);
}

void verify(const Schedule& schedule, const Locate& locate) { verified_order(schedule, locate); }

}  // namespace troupe::pipeline
