#include "pipeline/schedule/patterns.h"

#include <algorithm>
#include <cstdint>
#include <deque>

namespace troupe::pipeline {
namespace {

/// Micro-batches enter this many ticks apart. Whole ticks keep the count of those in flight exact.
constexpr std::int64_t wave_ticks = 1024;

/// For each stage, the time that a lone micro-batch takes from its forward there to its input gradient there,
/// less the last stage's.
std::vector<double> round_trips(const SearchProblem& problem) {
  const auto& stages = problem.costs.stages;
  std::vector<double> trips(stages.size());
  for (std::size_t stage = stages.size() - 1; stage-- > 0;) {
    const bool hops = problem.rank_of_stage[stage] != problem.rank_of_stage[stage + 1];
    trips[stage] = trips[stage + 1] + stages[stage].forward + stages[stage + 1].input_gradient +
                   (hops ? 2 * problem.costs.hop : 0);
  }
  return trips;
}

/// Scales the round trips, so that the first stage's takes `depth` ticks.
std::vector<std::int64_t> lifespans(const std::vector<double>& trips, std::int64_t depth) {
  std::vector<std::int64_t> ticks;
  ticks.reserve(trips.size());
  for (const double trip : trips) ticks.push_back(trip > 0 ? std::int64_t(trip / trips[0] * depth) : 0);
  return ticks;
}

std::int64_t deepest_that_fits(const SearchProblem& problem, const std::vector<double>& trips) {
  // An input gradient may leave more for its weight gradient than it frees.
  std::vector<double> reserves(problem.activation_limits.size());
  for (std::size_t stage = 0; const int rank : problem.rank_of_stage)
    reserves[rank] = std::max(reserves[rank], problem.costs.stages[stage++].growth_of(Pass::input_gradient));
  std::int64_t fitting = 0;
  for (std::int64_t too_deep = problem.micro_batches * wave_ticks + 1; fitting + 1 < too_deep;) {
    const std::int64_t depth = (fitting + too_deep) / 2;
    const auto ticks = lifespans(trips, depth);
    std::vector<double> held = reserves;
    for (std::size_t stage = 0; stage < ticks.size(); ++stage) {
      const std::int64_t in_flight = std::max<std::int64_t>(1, (ticks[stage] + wave_ticks - 1) / wave_ticks);
      held[problem.rank_of_stage[stage]] += in_flight * problem.costs.stages[stage].activations;
    }
    (problem.admits(held) ? fitting : too_deep) = depth;
  }
  return fitting;
}

Schedule wavefront(const SearchProblem& problem, const std::vector<std::int64_t>& lifespan_of_stage) {
  Schedule schedule{.micro_batch_count = problem.micro_batches, .rank_of_stage = problem.rank_of_stage};
  schedule.actions.resize(problem.activation_limits.size());
  for (int micro_batch = 0; micro_batch < problem.micro_batches; ++micro_batch) {
    const auto add = [&](int stage, Pass pass) {
      schedule.actions[problem.rank_of_stage[stage]].push_back({stage, pass, micro_batch});
    };
    for (int stage = 0; stage < schedule.stage_count(); ++stage) add(stage, Pass::forward);
    for (int stage = schedule.stage_count(); stage-- > 0;) add(stage, Pass::input_gradient);
  }
  // A stage's two passes lie half its lifespan before and after the micro-batch's turn at the last stage.
  const auto half_ticks_of = [&](const Action& action) {
    const std::int64_t lifespan = lifespan_of_stage[action.stage];
    return 2 * wave_ticks * action.micro_batch + (action.pass == Pass::forward ? -lifespan : lifespan);
  };
  for (auto& row : schedule.actions) std::ranges::stable_sort(row, {}, half_ticks_of);
  return schedule;
}

}  // namespace

bool SearchProblem::admits(const std::vector<double>& held_by_rank) const {
  return std::ranges::equal(held_by_rank, activation_limits, fits);
}

std::vector<Schedule> wavefronts(const SearchProblem& problem) {
  const auto& stages = problem.costs.stages;
  const std::vector<double> trips = round_trips(problem);
  const std::int64_t deepest = deepest_that_fits(problem, trips);
  // The pace of the warm-up, and that of the steady state while weight gradients are put off.
  const std::vector<double> paces[] = {
      problem.sum_by_rank([&](int stage) { return stages[stage].forward; }),
      problem.sum_by_rank([&](int stage) { return stages[stage].forward + stages[stage].input_gradient; })};
  std::vector<Schedule> schedules;
  for (const auto& pace_of_rank : paces) {
    const double pace = std::ranges::max(pace_of_rank);
    const double wanted = pace > 0 ? (trips[0] / pace + 1) * wave_ticks : 0;
    const std::int64_t depth = wanted < deepest ? static_cast<std::int64_t>(wanted) : deepest;
    schedules.push_back(wavefront(problem, lifespans(trips, depth)));
  }
  return schedules;
}

std::optional<Schedule> with_late_weight_gradients(const Schedule& skeleton, const SearchProblem& problem) {
  Schedule schedule{.micro_batch_count = problem.micro_batches, .rank_of_stage = problem.rank_of_stage};
  for (int rank = 0; rank < skeleton.rank_count(); ++rank) {
    std::vector<Action>& row = schedule.actions.emplace_back();
    std::deque<Action> pending;
    double held = 0;
    const auto growth_of = [&](const Action& action) {
      return problem.costs.stages[action.stage].growth_of(action.pass);
    };
    for (Action action : skeleton.actions[rank]) {
      if (action.pass == Pass::weight_gradient) continue;
      if (action.pass == Pass::backward) action.pass = Pass::input_gradient;
      for (held += growth_of(action); !fits(held, problem.activation_limits[rank]); pending.pop_front()) {
        if (pending.empty()) return std::nullopt;
        held += growth_of(row.emplace_back(pending.front()));
      }
      row.push_back(action);
      if (action.pass != Pass::forward)
        pending.push_back({action.stage, Pass::weight_gradient, action.micro_batch});
    }
    row.insert(row.end(), pending.begin(), pending.end());
  }
  return schedule;
}

}  // namespace troupe::pipeline
