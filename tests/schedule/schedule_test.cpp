#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <limits>
#include <map>
#include <random>
#include <ranges>
#include <set>

#include "pipeline/schedule/generators.h"
#include "pipeline/schedule/search.h"
#include "pipeline/schedule/simulator.h"
#include "pipeline/schedule/verifier.h"
#include "troupe/error.h"

namespace troupe::pipeline {
namespace {

constexpr double unlimited = std::numeric_limits<double>::infinity();

/// Table 5 of Qi et al., "Zero Bubble Pipeline Parallelism" (arXiv 2401.10241): the authors' profiled times
/// in microseconds, and their bubble rates.
struct PaperRow {
  int ranks, micro_batches;
  double forward, input_gradient, weight_gradient, hop, kept_for_weights;
  double one_f_one_b, zb_h1, zb_h2, zb_1p, zb_2p;

  std::vector<int> placement() const { return place_stages("1f1b", ranks); }
  Costs costs() const {
    return even_costs(placement(), {forward, input_gradient, weight_gradient, 1, kept_for_weights}, hop);
  }
};

constexpr PaperRow paper_rows[] = {
    {8, 24, 18522, 18086, 9337, 601, 0.3664, 0.2431, 0.1585, 0.1083, 0.1585, 0.0433},
    {8, 32, 18513, 18086, 9331, 626, 0.3664, 0.1985, 0.1242, 0.0837, 0.1242, 0.0039},
    {8, 64, 18546, 18097, 9321, 762, 0.3664, 0.1240, 0.0674, 0.0444, 0.0674, 0.0026},
    {8, 24, 29718, 29444, 19927, 527, 0.4324, 0.2347, 0.1323, 0.0698, 0.1323, 0.0029},
    {8, 32, 29802, 29428, 19530, 577, 0.4324, 0.1898, 0.1045, 0.0559, 0.1045, 0.0022},
    {8, 64, 29935, 29621, 19388, 535, 0.4324, 0.1091, 0.0554, 0.0294, 0.0554, 0.0010},
    {16, 48, 11347, 11248, 8132, 377, 0.4324, 0.2552, 0.1397, 0.0672, 0.1397, 0.0066},
    {16, 64, 11307, 11254, 8101, 379, 0.4324, 0.2082, 0.1088, 0.0516, 0.1088, 0.0054},
    {16, 128, 11325, 11308, 8109, 378, 0.4324, 0.1251, 0.0576, 0.0266, 0.0576, 0.0028},
    {32, 96, 10419, 10207, 7715, 408, 0.4324, 0.2646, 0.1421, 0.0641, 0.1421, 0.0038},
    {32, 128, 10408, 10204, 7703, 408, 0.4324, 0.2168, 0.1106, 0.0490, 0.1106, 0.0029},
    {32, 256, 10402, 10248, 7698, 460, 0.4324, 0.1352, 0.0594, 0.0257, 0.0594, 0.0018},
};
constexpr double paper_rounding = 0.00005;

Timeline with_unit_costs(std::string_view kind, const ScheduleSize& size) {
  const Schedule schedule = generate_schedule(kind, size);
  return simulate(schedule, even_costs(schedule.rank_of_stage));
}

double highest_peak(const Timeline& timeline) { return std::ranges::max(timeline.peak_activations); }

int draw_between(std::mt19937& random, int lowest, int highest) {
  return lowest + static_cast<int>(random() % (highest - lowest + 1));
}

/// Whole numbers with many zeros, so that ties are common.
Costs random_costs(std::mt19937& random, std::size_t stages) {
  const auto amount = [&] { return static_cast<double>(std::max(0, draw_between(random, -2, 9))); };
  Costs costs{.hop = std::floor(amount() / 3)};
  while (costs.stages.size() < stages)
    costs.stages.push_back({amount(), amount(), amount(), amount(), amount()});
  return costs;
}

Schedule random_published(std::mt19937& random, int ranks_up_to, int micro_batches_up_to) {
  const std::string_view kind = schedule_kinds()[random() % schedule_kinds().size()];
  const bool is_looped = kind == "interleaved" || kind.starts_with("looped");
  return generate_schedule(
      kind, {draw_between(random, 1, ranks_up_to), draw_between(random, 1, micro_batches_up_to),
             is_looped ? draw_between(random, 1, 4) : 0});
}

/// Whether each stage runs F, I and W once for each micro-batch, in ascending order.
bool is_complete_and_ascending(const Schedule& schedule) {
  std::map<std::pair<int, Pass>, int> counts;
  for (const auto& row : schedule.actions) {
    for (const Action& action : row) {
      for (const Pass part : {Pass::forward, Pass::input_gradient, Pass::weight_gradient}) {
        const bool runs = action.pass == part || (action.pass == Pass::backward && part != Pass::forward);
        if (runs && counts[{action.stage, part}]++ != action.micro_batch) return false;
      }
    }
  }
  return std::ssize(counts) == 3 * schedule.stage_count() &&
         std::ranges::all_of(counts,
                             [&](const auto& entry) { return entry.second == schedule.micro_batch_count; });
}

/// The harshest machine: a rank has one queue for its actions and transfers, and a transfer waits until it
/// heads the queues of both its ranks.
class BlockingRanks {
 public:
  explicit BlockingRanks(const Schedule& schedule, bool share_memory = false)
      : schedule_(schedule), share_memory_(share_memory), queues_(schedule.rank_count()) {}

  void enqueue_action(const Action& action) { queues_[rank_of(action.stage)].push_back({action, -1}); }

  /// Enqueues the action, and the transfer of its result on both ranks.
  void enqueue_with_transfer(const Action& action) {
    enqueue_action(action);
    const int reader = action.stage + (action.pass == Pass::forward ? 1 : -1);
    if (action.pass == Pass::weight_gradient || reader < 0 || reader == schedule_.stage_count()) return;
    if (rank_of(reader) == rank_of(action.stage)) return;
    queues_[rank_of(action.stage)].push_back({action, rank_of(reader)});
    queues_[rank_of(reader)].push_back({action, rank_of(action.stage)});
  }

  bool runs_to_end() {
    for (bool moved = true; moved;) {
      moved = false;
      for (int rank = 0; rank < schedule_.rank_count(); ++rank) moved |= step(rank);
    }
    return std::ranges::all_of(queues_, [](const auto& queue) { return queue.empty(); });
  }

 private:
  struct Step {
    Action action;
    int peer;  ///< Negative for the action itself.
  };
  using Value = std::tuple<int, int, bool, int>;  // Rank, stage, is a gradient, micro-batch.

  int rank_of(int stage) const { return schedule_.rank_of_stage[stage]; }

  bool has_inputs(int rank, const Action& action) const {
    const auto has = [&](int stage, bool gradient) {
      return stage < 0 || stage == schedule_.stage_count() ||
             values_.contains({share_memory_ ? 0 : rank, stage, gradient, action.micro_batch});
    };
    if (action.pass == Pass::forward) return has(action.stage - 1, false);
    if (action.pass == Pass::weight_gradient) return has(action.stage, true);
    return has(action.stage, false) && has(action.stage + 1, true);
  }

  bool step(int rank) {
    if (queues_[rank].empty()) return false;
    const auto [action, peer] = queues_[rank].front();
    const auto produce = [&, action = action](int holder) {
      values_.insert(
          {share_memory_ ? 0 : holder, action.stage, action.pass != Pass::forward, action.micro_batch});
      queues_[holder].pop_front();
    };
    if (peer < 0 ? !has_inputs(rank, action)
                 : queues_[peer].front().action != action || queues_[peer].front().peer != rank) {
      return false;
    }
    produce(rank);
    if (peer >= 0) produce(peer);
    return true;
  }

  const Schedule& schedule_;
  bool share_memory_;
  std::vector<std::deque<Step>> queues_;
  std::set<Value> values_;
};

void expect_safe_global_order(const Schedule& schedule, const Costs& costs) {
  BlockingRanks ranks(schedule);
  std::vector<std::vector<Action>> rows(schedule.rank_count());
  const Timeline timeline = simulate(schedule, costs);
  std::vector<double> starts;
  for (const Action& action : global_order(schedule, costs)) {
    const int rank = schedule.rank_of_stage[action.stage];
    starts.push_back(timeline.actions[rank].at(rows[rank].size()).start);
    rows[rank].push_back(action);
    ranks.enqueue_with_transfer(action);
  }
  EXPECT_TRUE(rows == schedule.actions);
  EXPECT_TRUE(std::ranges::is_sorted(starts));
  EXPECT_TRUE(ranks.runs_to_end());
}

TEST(Simulator, ReproducesThePublishedBubbleRates) {
  for (const PaperRow& row : paper_rows) {
    const auto rate_of = [&](std::string_view kind) {
      return simulate(generate_schedule(kind, {row.ranks, row.micro_batches}), row.costs()).bubble_rate;
    };
    EXPECT_NEAR(rate_of("1f1b"), row.one_f_one_b, paper_rounding);
    EXPECT_NEAR(rate_of("zb-h1"), row.zb_h1, paper_rounding);
    EXPECT_NEAR(rate_of("zb-h2"), row.zb_h2, paper_rounding);
  }
}

TEST(Simulator, TimesEachStageByItsOwnCostsAndHopsOnlyBetweenRanks) {
  using enum Pass;
  const Schedule schedule{"by hand",
                          1,
                          {0, 1, 1},
                          {{{0, forward, 0}, {0, backward, 0}},
                           {{1, forward, 0},
                            {2, forward, 0},
                            {2, input_gradient, 0},
                            {1, backward, 0},
                            {2, weight_gradient, 0}}}};
  const Timeline timeline =
      simulate(schedule, {{{1, 2, 3, 5, 9}, {10, 20, 30, 7, 9}, {100, 200, 300, 2, 6}}, 0.5});
  EXPECT_EQ(timeline.actions[1][0].start, 1.5);
  EXPECT_EQ(timeline.actions[1][1].start, 11.5);
  EXPECT_EQ(timeline.actions[0][1].start, 362);
  EXPECT_EQ(timeline.actions[0][1].end, 367);
  EXPECT_EQ(timeline.makespan, 661.5);
  EXPECT_EQ(timeline.span, 660);
  EXPECT_DOUBLE_EQ(timeline.bubble_rate, 1 - 333.0 / 660);
  EXPECT_EQ(timeline.peak_activations, (std::vector<double>{5, 13}));
}

TEST(Simulator, RunsInferenceAsAWavefrontThatKeepsNoActivations) {
  const Schedule schedule = inference_schedule({0, 1, 2}, 5);
  const Timeline timeline = simulate(schedule, even_costs(schedule.rank_of_stage));
  EXPECT_EQ(timeline.makespan, 7);
  EXPECT_EQ(highest_peak(timeline), 1);
  const Schedule folded = inference_schedule({0, 1, 2, 1, 0}, 4);
  expect_safe_global_order(folded, even_costs(folded.rank_of_stage));
}

// The idle times and peaks are those that each schedule's authors derive for F = I = W = 1.
TEST(Kinds, HaveTheirPublishedBubblesAndMemory) {
  for (int ranks = 1; ranks <= 12; ++ranks) {
    const int micro_batches = 3 * ranks;
    const auto expect = [&](std::string_view kind, int chunks, double idle, double peak) {
      const Timeline timeline = with_unit_costs(kind, {ranks, micro_batches, chunks});
      EXPECT_EQ(timeline.span - 3 * micro_batches, idle) << kind << " on " << ranks;
      EXPECT_EQ(highest_peak(timeline), peak) << kind << " on " << ranks;
    };
    expect("gpipe", 1, 3 * (ranks - 1), micro_batches);
    expect("1f1b", 1, 3 * (ranks - 1), ranks);
    expect("interleaved", 4, 3 * (ranks - 1) / 4.0, ranks + (ranks - 1) / 4.0);
    expect("looped-bfs", 4, 3 * (ranks - 1) / 4.0, micro_batches);
    expect("zb-h1", 1, ranks - 1, ranks);
    expect("zb-h2", 1, 0, 2 * ranks - 1);
    expect("zb-v", 2, 0, ranks);
    EXPECT_EQ(highest_peak(with_unit_costs("dualpipe-v", {ranks, micro_batches})), ranks + 0.5);
  }
}

// Qi et al., arXiv 2405.15362: a half and a third of 1F1B's memory, for a half and two thirds of its bubble.
TEST(Kinds, VHalfAndVMinKeepTheirBounds) {
  for (int ranks = 1; ranks <= 24; ++ranks) {
    for (const int micro_batches : {2 * ranks, 3 * ranks + 1}) {
      const Timeline half = with_unit_costs("v-half", {ranks, micro_batches});
      EXPECT_LE(highest_peak(half), std::ceil((ranks + 1) / 2.0)) << ranks;
      EXPECT_LE(half.span - 3 * micro_batches, 3 * ranks / 2.0) << ranks;
      const Timeline least = with_unit_costs("v-min", {ranks, micro_batches});
      EXPECT_LE(highest_peak(least), std::ceil((ranks + 2) / 3.0)) << ranks;
      EXPECT_LE(least.span - 3 * micro_batches, 2 * ranks) << ranks;
    }
  }
}

TEST(Kinds, LoopedHalfHoldsLittleMoreThanOneMicroBatchOnTwoRanks) {
  for (int chunks = 1; chunks <= 8; ++chunks) {
    const Timeline timeline = with_unit_costs("looped-half", {2, 8, chunks});
    EXPECT_NEAR(timeline.peak_activations[0], 1 + 1.0 / chunks, 1e-9) << chunks;
    EXPECT_NEAR(timeline.peak_activations[1], 1, 1e-9) << chunks;
  }
}

TEST(Kinds, LoopedHalfIdlesOnlyWhileItFillsAndDrains) {
  for (int ranks = 1; ranks <= 8; ++ranks) {
    for (int chunks = 1; chunks <= 5; ++chunks) {
      const auto idle = [&](int micro_batches) {
        return with_unit_costs("looped-half", {ranks, micro_batches, chunks}).span - 3 * micro_batches;
      };
      EXPECT_NEAR(idle(8 * ranks), idle(4 * ranks), 1e-6) << ranks << 'x' << chunks;
      EXPECT_LE(idle(4 * ranks), 3 * (ranks - 1) + 1e-6) << "1F1B's, at " << ranks << 'x' << chunks;
    }
  }
}

TEST(Kinds, InterleavingSpreadsARemainderWithoutAnExtraBubble) {
  for (int micro_batches = 4; micro_batches < 30; ++micro_batches) {
    EXPECT_EQ(with_unit_costs("interleaved", {4, micro_batches}).span - 3 * micro_batches, 4.5)
        << micro_batches;
  }
}

TEST(Kinds, AreValidAndAscendingAtEverySmallSize) {
  for (const std::string_view kind : schedule_kinds()) {
    for (int ranks = 1; ranks <= 7; ++ranks) {
      for (int micro_batches = 1; micro_batches <= 3 * ranks + 2; ++micro_batches) {
        const Schedule schedule = generate_schedule(kind, {ranks, micro_batches});
        ASSERT_NO_THROW(verify(schedule)) << kind << ' ' << ranks << 'x' << micro_batches;
        ASSERT_TRUE(is_complete_and_ascending(schedule)) << kind << ' ' << ranks << 'x' << micro_batches;
        ASSERT_EQ(schedule.rank_of_stage, place_stages(kind, ranks));
      }
    }
    EXPECT_NO_THROW(verify(generate_schedule(kind, {64, 256}))) << kind;
  }
}

TEST(GlobalOrder, LetsBlockingSendsFinishUnderAnyCosts) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Schedule schedule = random_published(random, 8, 20);
    EXPECT_TRUE(is_complete_and_ascending(schedule));
    expect_safe_global_order(schedule, random_costs(random, schedule.stage_count()));
    expect_safe_global_order(schedule, even_costs(schedule.rank_of_stage, {0, 0, 0}));
  }
}

TEST(Verifier, AcceptsAShuffledScheduleExactlyIfBlockingRanksCanRunIt) {
  std::map<bool, int> verdicts;
  for (unsigned seed = 0; seed < 600; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Schedule schedule = random_published(random, 4, 6);
    auto& row = schedule.actions[random() % schedule.actions.size()];
    const auto first = row.begin() + draw_between(random, 0, static_cast<int>(row.size()) - 2);
    std::shuffle(first, first + std::min<std::ptrdiff_t>(3, row.end() - first), random);
    try {
      expect_safe_global_order(schedule, random_costs(random, schedule.stage_count()));
      ++verdicts[true];
    } catch (const Refusal&) {
      BlockingRanks without_transfers(schedule, /*share_memory=*/true);
      for (const auto& actions : schedule.actions) {
        for (const Action& action : actions) without_transfers.enqueue_action(action);
      }
      EXPECT_FALSE(without_transfers.runs_to_end());
      ++verdicts[false];
    }
  }
  EXPECT_GT(verdicts[true], 100);
  EXPECT_GT(verdicts[false], 100);
}

TEST(Search, IsAtLeastAsGoodAsThePublishedSearch) {
  for (const PaperRow& row : paper_rows) {
    for (const auto& [limit, published] : {std::pair{row.ranks, row.zb_1p}, {2 * row.ranks, row.zb_2p}}) {
      const std::vector<double> limits(row.ranks, limit);
      const Timeline timeline =
          simulate(search_schedule(row.placement(), row.micro_batches, row.costs(), limits), row.costs());
      EXPECT_LT(timeline.bubble_rate, published + paper_rounding) << row.ranks << 'x' << row.micro_batches;
      EXPECT_LE(highest_peak(timeline), limit + 1e-9);
    }
  }
}

TEST(Search, NeverLosesToAPublishedScheduleOfTheSameMemory) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Schedule published = random_published(random, 5, 12);
    Costs costs = random_costs(random, published.stage_count());
    // The search splits every backward pass, so it would hold what a whole one never does.
    if (std::ranges::count(published.actions | std::views::join, Pass::backward, &Action::pass) > 0) {
      for (StageCosts& stage : costs.stages) stage.activations += stage.kept_for_weights;
    }
    const Timeline rival = simulate(published, costs);
    const Schedule found =
        search_schedule(published.rank_of_stage, published.micro_batch_count, costs, rival.peak_activations);
    EXPECT_LE(simulate(found, costs).span, rival.span);
  }
}

TEST(Search, TakesNoMoreMemoryThanZbH2WhereThatHasNoBubble) {
  const std::vector<int> placement = place_stages("zb-h2", 4);
  const Costs costs = even_costs(placement);
  const Timeline timeline = simulate(search_schedule(placement, 16, costs, std::vector(4, unlimited)), costs);
  EXPECT_EQ(timeline.bubble_rate, 0);
  EXPECT_LE(highest_peak(timeline), 7);
}

TEST(Search, KeepsEachRanksLimitOnAnyPlacement) {
  for (unsigned seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    std::vector<int> placement(draw_between(random, 1, 8));
    for (int& rank : placement) rank = draw_between(random, 0, 3);
    const Costs costs = random_costs(random, placement.size());
    std::vector<double> limits(count_ranks(placement));
    for (std::size_t stage = 0; stage < placement.size(); ++stage) {
      limits[placement[stage]] +=
          std::max(costs.stages[stage].activations, costs.stages[stage].kept_for_weights);
    }
    for (double& limit : limits)
      limit = random() % 8 == 0 ? unlimited : limit * draw_between(random, 3, 12) / 3;

    const Schedule found = search_schedule(placement, draw_between(random, 1, 12), costs, limits);
    EXPECT_TRUE(is_complete_and_ascending(found));
    EXPECT_TRUE(std::ranges::equal(simulate(found, costs).peak_activations, limits, std::less_equal{}));
    EXPECT_TRUE(found == search_schedule(placement, found.micro_batch_count, costs, limits));
  }
}

}  // namespace
}  // namespace troupe::pipeline
