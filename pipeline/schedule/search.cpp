#include "pipeline/schedule/search.h"

#include <algorithm>
#include <compare>
#include <limits>
#include <numeric>
#include <utility>

#include "base/errors.h"
#include "pipeline/schedule/generators.h"
#include "pipeline/schedule/patterns.h"
#include "pipeline/schedule/simulator.h"
#include "pipeline/schedule/squeeze.h"

namespace troupe::pipeline {
namespace {

void check_limits(const SearchProblem& problem) {
  const int ranks = count_ranks(problem.rank_of_stage);
  if (std::ssize(problem.activation_limits) != ranks) {
    refuse("there are {} ranks, but {} activation limits", ranks, problem.activation_limits.size());
  }
  std::vector<double> held(ranks);
  std::vector<double> needs(ranks);
  for (auto stage = problem.costs.stages.begin(); const int rank : problem.rank_of_stage) {
    needs[rank] = std::max(needs[rank], held[rank] + std::max(stage->activations, stage->kept_for_weights));
    held[rank] += stage++->activations;
  }
  for (int rank = 0; rank < ranks; ++rank) {
    if (!fits(needs[rank], problem.activation_limits[rank])) {
      refuse("rank {} needs {:g} of activations for one micro-batch, but its limit is {:g}", rank,
             needs[rank], problem.activation_limits[rank]);
    }
  }
}

/// No schedule has a shorter span. A rank must do its own work, and the first stage's rank must also wait
/// until each stage has been reached, has run its forwards and input gradients, and has passed the last
/// gradient back.
double span_floor(const SearchProblem& problem) {
  const auto& stages = problem.costs.stages;
  const auto work = problem.sum_by_rank(
      [&](int stage) { return stages[stage].forward + stages[stage].time_of(Pass::backward); });
  double floor = std::ranges::max(work) * problem.micro_batches;
  double there_and_back = stages[0].weight_gradient;
  for (std::size_t stage = 0; stage < stages.size(); ++stage) {
    if (stage > 0 && problem.rank_of_stage[stage] != problem.rank_of_stage[stage - 1]) {
      there_and_back += 2 * problem.costs.hop;
    }
    const double pace = stages[stage].forward + stages[stage].input_gradient;
    floor = std::max(floor, there_and_back + pace * problem.micro_batches);
    there_and_back += pace;
  }
  return floor;
}

/// Squeezes each pattern that fits under the real costs, and then tunes the most promising ones.
class Search {
 public:
  explicit Search(const SearchProblem& problem) : problem_(problem), floor_(span_floor(problem)) {}

  Schedule run() {
    for (const Schedule& skeleton : wavefronts(problem_)) add_pattern(skeleton);
    for (const Schedule& published : generate_for_placement(problem_.rank_of_stage, problem_.micro_batches)) {
      consider(published);
      add_pattern(published);
    }
    std::ranges::stable_sort(patterns_, {}, &Pattern::span);
    patterns_.resize(std::min(patterns_.size(), tuned_patterns));
    for (const Pattern& pattern : patterns_) {
      for (const Patience& patience : tuned_patiences) tune(pattern.schedule, patience);
    }
    ensure(!best_.actions.empty(), "a wavefront fits wherever one micro-batch does");
    best_.name = searched_kind;
    return std::move(best_);
  }

 private:
  static constexpr std::size_t tuned_patterns = 2;
  static constexpr Patience tuned_patiences[] = {{.gap_share = 1}, {.gap_share = 0.5, .spares_last = true}};
  static constexpr int tuning_steps = 8;

  /// Lower is better.
  struct Score {
    double span = std::numeric_limits<double>::infinity();
    double makespan = 0;
    double activations = 0;

    auto operator<=>(const Score&) const = default;
  };

  struct Pattern {
    Schedule schedule;
    double span = 0;  ///< The best of its first trials.
  };

  bool unbeatable() const { return best_score_.span <= floor_ * (1 + 1e-9); }

  /// Keeps the schedule if it fits and is the best so far. Returns its span.
  double consider(Schedule schedule) {
    const Timeline timeline = simulate(schedule, problem_.costs);
    const auto& peaks = timeline.peak_activations;
    const Score score{timeline.span, timeline.makespan, std::accumulate(peaks.begin(), peaks.end(), 0.0)};
    if (score < best_score_ && problem_.admits(peaks)) {
      best_score_ = score;
      best_ = std::move(schedule);
    }
    return timeline.span;
  }

  double try_squeezing(const Schedule& pattern, const Patience& patience) {
    return consider(squeeze(pattern, problem_.costs, problem_.activation_limits, patience));
  }

  void add_pattern(const Schedule& skeleton) {
    if (unbeatable()) return;
    auto pattern = with_late_weight_gradients(skeleton, problem_);
    if (!pattern || std::ranges::count(patterns_, *pattern, &Pattern::schedule) > 0) return;
    const double patient = try_squeezing(*pattern, {.gap_share = 1});
    const double eager = try_squeezing(*pattern, {.gap_share = 0.25});
    patterns_.push_back({std::move(*pattern), std::min(patient, eager)});
  }

  /// Ranks that aim at too long a span idle it away. Ranks that aim at too short a one fill every gap, delay
  /// each other and miss it. The best aim is the shortest that is met.
  void tune(const Schedule& pattern, Patience patience) {
    double missed = floor_;
    double met = best_score_.span;
    for (int step = 0; step < tuning_steps && !unbeatable(); ++step) {
      const double aim = patience.span_max = std::midpoint(missed, met);
      (try_squeezing(pattern, patience) <= aim ? met : missed) = aim;
    }
  }

  const SearchProblem& problem_;
  double floor_;
  std::vector<Pattern> patterns_;
  Schedule best_;
  Score best_score_;
};

}  // namespace

Schedule search_schedule(const std::vector<int>& rank_of_stage, int micro_batches, const Costs& costs,
                         const std::vector<double>& activation_limits) {
  check_size(count_ranks(rank_of_stage), std::ssize(rank_of_stage), micro_batches);
  check_costs(costs, static_cast<int>(rank_of_stage.size()));
  const SearchProblem problem{rank_of_stage, micro_batches, costs, activation_limits};
  check_limits(problem);
  return Search{problem}.run();
}

}  // namespace troupe::pipeline
