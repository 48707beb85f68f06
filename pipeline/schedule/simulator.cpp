#include "pipeline/schedule/simulator.h"

#include <algorithm>
#include <tuple>

#include "pipeline/schedule/dependencies.h"
#include "pipeline/schedule/replicas.h"
#include "pipeline/schedule/verifier.h"

namespace troupe::pipeline {
namespace {

/// Times the actions of a verified order, and returns them by rank.
std::vector<std::vector<TimedAction>> time_actions(const Schedule& schedule, const std::vector<Action>& order,
                                                   const Costs& costs) {
  check_costs(costs, schedule.stage_count());
  ActionTable<double> ends(schedule.stage_count(), schedule.micro_batch_count);
  std::vector<std::vector<TimedAction>> rows(schedule.rank_count());
  for (int rank = 0; rank < schedule.rank_count(); ++rank) rows[rank].reserve(schedule.actions[rank].size());
  for (const Action& action : order) {
    const int rank = schedule.rank_of_stage[action.stage];
    double start = rows[rank].empty() ? 0 : rows[rank].back().end;
    if (const auto input = input_of(action, schedule.stage_count())) {
      start = std::max(start, ends[*input] + (schedule.rank_of_stage[input->stage] == rank ? 0 : costs.hop));
    }
    ends[action] = start + costs.stages[action.stage].time_of(action.pass);
    rows[rank].push_back({action, start, ends[action]});
  }
  return rows;
}

double peak_of(const std::vector<Action>& row, const Costs& costs, bool trains) {
  double held = 0;
  double peak = 0;
  for (const Action& action : row) {
    held = (trains ? held : 0) + costs.stages[action.stage].growth_of(action.pass);
    peak = std::max(peak, held);
  }
  return peak;
}

Costs costs_in(const Chain& chain, const Costs& whole) {
  const auto first = whole.stages.begin() + chain.first_stage;
  return {{first, first + chain.schedule.stage_count()}, whole.hop};
}

std::vector<std::vector<TimedAction>> time_replicas(const Schedule& schedule, const Costs& costs) {
  if (schedule.replica_count == 1) return time_actions(schedule, verified_order(schedule), costs);
  std::vector<std::vector<TimedAction>> rows(schedule.rank_count());
  for (const Chain& chain : chains_of(schedule)) {
    if (chain.schedule.micro_batch_count == 0) continue;
    for (int rank = chain.first_rank; auto& row : time_replicas(chain.schedule, costs_in(chain, costs))) {
      for (TimedAction& timed : row) timed.action = chain.in_whole(timed.action);
      rows[rank++] = std::move(row);
    }
  }
  return rows;
}

/// Replicas do not depend on each other, so each may come whole before the next.
std::vector<Action> order_of_replicas(const Schedule& schedule, const Costs& costs) {
  std::vector<Action> order;
  for (const Chain& chain : chains_of(schedule)) {
    if (chain.schedule.micro_batch_count == 0) continue;
    for (const Action& action : global_order(chain.schedule, costs_in(chain, costs)))
      order.push_back(chain.in_whole(action));
  }
  return order;
}

}  // namespace

Timeline simulate(const Schedule& schedule, const Costs& costs) {
  Timeline timeline{.actions = time_replicas(schedule, costs)};
  const bool trains = schedule.has_backward();
  double mean_busy = 0;
  for (int rank = 0; rank < schedule.rank_count(); ++rank) {
    timeline.peak_activations.push_back(peak_of(schedule.actions[rank], costs, trains));
    const auto& row = timeline.actions[rank];
    if (row.empty()) continue;
    timeline.makespan = std::max(timeline.makespan, row.back().end);
    timeline.span = std::max(timeline.span, row.back().end - row.front().start);
    double busy = 0;
    for (const TimedAction& timed : row) busy += timed.end - timed.start;
    mean_busy += busy / schedule.rank_count();
  }
  if (timeline.span > mean_busy) timeline.bubble_rate = 1 - mean_busy / timeline.span;
  return timeline;
}

std::vector<Action> global_order(const Schedule& schedule, const Costs& costs) {
  if (schedule.replica_count > 1) return order_of_replicas(schedule, costs);
  std::vector<Action> order = verified_order(schedule);
  const auto timed = time_actions(schedule, order, costs);
  // With unit costs a start is a depth, which grows along every dependency even where real times stand still.
  const auto depths =
      time_actions(schedule, order, {.stages = std::vector<StageCosts>(schedule.stage_count())});

  struct Entry {
    std::tuple<double, double, int> key;
    Action action;
  };
  std::vector<Entry> entries;
  entries.reserve(order.size());
  for (int rank = 0; rank < schedule.rank_count(); ++rank) {
    for (std::size_t index = 0; index < timed[rank].size(); ++index) {
      entries.push_back(
          {{timed[rank][index].start, depths[rank][index].start, rank}, timed[rank][index].action});
    }
  }
  std::ranges::sort(entries, {}, &Entry::key);
  std::ranges::transform(entries, order.begin(), &Entry::action);
  return order;
}

}  // namespace troupe::pipeline
