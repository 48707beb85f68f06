#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "pipeline/plan/fit_suggestions.h"
#include "pipeline/plan/step_layout.h"
#include "planner/jobs.h"

namespace troupe::pipeline {
namespace {

/// Lays out every way to cut the draft into stages that have work, with every choice of recomputation.
std::optional<Fit> exhaustive_best(const TestJob& job, const TrainingChoices& choices, Plan plan) {
  const StepLayout layout{job.objective, job.examples, nullptr, choices, choices.micro_batches};
  const auto node_count = static_cast<graph::Origin>(job.model->nodes.size());
  const std::vector<graph::Origin> places = CutSearch{layout.flow(), {.node_count = node_count}}.places();
  std::optional<Fit> best;
  const std::function<void(int, std::size_t)> choose = [&](int stage, std::size_t place) {
    plan.stages[stage].first_node = places[place];
    for (const Recomputation recomputation : all_recomputations) {
      if (choices.recomputation.value_or(recomputation) != recomputation) continue;
      plan.stages[stage].recomputation = recomputation;
      if (stage + 1 < plan.stage_count()) {
        for (std::size_t next = place + 1; next + 1 < places.size(); ++next) choose(stage + 1, next);
      } else if (Fit fit = layout.measure(plan); fit.fits() && (!best || fit.seconds < best->seconds)) {
        best = std::move(fit);
      }
    }
  };
  choose(0, 0);
  return best;
}

using enum Recomputation;

std::vector<Recomputation> recomputations_of(const Plan& plan) {
  std::vector<Recomputation> recomputations(plan.stages.size());
  std::ranges::transform(plan.stages, recomputations.begin(), &Plan::Stage::recomputation);
  return recomputations;
}

TEST(Choice, CutsAreAsGoodAsExhaustiveSearch) {
  int fitting_count = 0;
  int tight_count = 0;
  for (std::uint64_t seed = 0; seed < 96; ++seed) {
    std::mt19937_64 random{seed};
    const std::size_t device_count = 2 + seed % 2;
    const TestJob job = TestJob::random(seed, 64, 7);
    TrainingChoices choices =
        job.choices(std::vector(device_count, 1_GiB), seed % 4 < 2 ? "1f1b" : "zb-h1", 4);
    if (device_count == 3) choices.recomputation = Recomputation::none;
    for (std::size_t rank = 0; rank < device_count; ++rank)
      choices.hints.slowdowns.push_back(1 + static_cast<double>(random() % 3));
    const Fit roomy = job.plan(choices).fit;
    for (std::size_t rank = 0; seed % 3 != 0 && rank < device_count; ++rank)
      choices.devices[rank].capacity = Bytes{roomy.memory[rank].total().count() * (70 + random() % 70) / 100};

    const std::optional<Fit> best =
        exhaustive_best(job, choices, choices.hints.draft(choices.devices, roomy.plan.schedule));
    if (!best) continue;
    ++fitting_count;
    tight_count += best->plan.stages != roomy.plan.stages ? 1 : 0;
    try {
      EXPECT_LE(job.plan(choices).fit.seconds, best->seconds * (1 + 1e-9)) << "seed " << seed;
    } catch (const PlanDoesNotFit&) {
      ADD_FAILURE() << "seed " << seed << " is refused, although it fits";
    }
  }
  EXPECT_GE(fitting_count, 40);
  EXPECT_GE(tight_count, 10);
}

class Choices : public testing::Test {
 protected:
  /// The smallest capacity, within a twentieth, for which devices with these shares of it have a plan.
  Bytes smallest_unit(const TestJob& job, TrainingChoices choices,
                      const std::vector<std::size_t>& shares) const {
    std::size_t too_small = 0;
    std::size_t enough = (4_MiB).count();
    while (enough - too_small > enough / 20) {
      const std::size_t middle = std::midpoint(too_small, enough);
      for (std::size_t rank = 0; rank < shares.size(); ++rank)
        choices.devices[rank].capacity = Bytes{middle * shares[rank]};
      try {
        job.plan(choices);
        enough = middle;
      } catch (const PlanDoesNotFit&) {
        too_small = middle;
      }
    }
    return Bytes{enough};
  }

  const TestJob job_ = TestJob::gpt({.layers = 4, .width = 64, .vocabulary = 64, .positions = 64}, 8);
};

TEST_F(Choices, TheDefaultIsAsFastAsWhatAUserCouldFix) {
  for (const Bytes capacity : {1_GiB, 3_MiB}) {
    const double chosen = job_.plan(job_.choices({capacity, capacity})).fit.seconds;
    for (const char* kind : {"1f1b", "zb-v"}) {
      for (const int count : {2, 8}) {
        try {
          // A plainer schedule is preferred until another gains 3%.
          EXPECT_LE(chosen, 1.04 * job_.plan(job_.choices({capacity, capacity}, kind, count)).fit.seconds)
              << kind << count;
        } catch (const PlanDoesNotFit&) {
          EXPECT_LT(capacity, 1_GiB);
        }
      }
    }
  }
}

TEST_F(Choices, WhatIsFixedStaysFixed) {
  EXPECT_EQ(job_.plan(job_.choices({1_GiB, 1_GiB}, "gpipe")).fit.plan.schedule.name, "gpipe");
  EXPECT_EQ(job_.plan(job_.choices({1_GiB, 1_GiB}, "auto")).fit.plan.schedule.name, "auto");
  EXPECT_EQ(job_.plan(job_.choices({1_GiB, 1_GiB}, "", 3)).step.rows.size(), 3);

  TrainingChoices choices = job_.choices({1_GiB, 1_GiB});
  choices.cuts = {"h1.ln1"};
  choices.recomputation = Recomputation::all;
  const Plan plan = job_.plan(choices).fit.plan;
  ASSERT_EQ(plan.stage_count(), 2);
  EXPECT_EQ(job_.model->nodes[plan.stages[1].first_node].name, "h1.ln1");
  EXPECT_EQ(recomputations_of(plan), (std::vector{all, all}));
}

TEST_F(Choices, AStageRecomputesNoMoreThanItLacksRoomFor) {
  TrainingChoices choices = job_.choices({1_GiB, 1_GiB}, "gpipe", 8);
  choices.cuts = {"h2.ln1"};
  for (const Recomputation expected : {none, cheap, all}) {
    const Fit fit = job_.plan(choices).fit;
    EXPECT_EQ(recomputations_of(fit.plan), (std::vector{expected, none}));
    choices.devices[0].capacity = fit.memory[0].total() - Bytes{1};
  }
}

// Of the 16 numbers that a layer saves for each token and unit of width, two norms give 1 each and GELU 4.
TEST_F(Choices, CheapRecomputationDropsNormsAndActivationsAndRepeatsNoProduct) {
  TrainingChoices choices = job_.choices({1_GiB}, "gpipe", 8);
  std::map<Recomputation, double> saved;
  std::map<Recomputation, double> operations;
  for (const Recomputation recomputation : {none, cheap}) {
    choices.recomputation = recomputation;
    const TrainingPlan plan = job_.plan(choices);
    saved[recomputation] = costs_of(*plan.programs.front(), plan.fit.plan).stages.front().activations;
    for (const Task& task : plan.programs.front()->tasks)
      operations[recomputation] += task.cost.matrix_operations;
  }
  EXPECT_GE(saved[none] - saved[cheap], 4 * 6 * 64 * 64 * sizeof(float));
  EXPECT_EQ(operations[cheap], operations[none]);
}

// An estimate that is too low costs a layout, and a large model can afford only a few.
TEST_F(Choices, EstimatesCountACheapValueThatCrossesACut) {
  const TrainingChoices choices = job_.choices({1_GiB, 1_GiB}, "gpipe", 8);
  const StepLayout layout{job_.objective, job_.examples, nullptr, choices, 8};
  Plan plan = job_.plan(choices).fit.plan;
  const CutSearch::Room room{plan.speed_of(0), 1e9, {{{8, 0}}}, cheap, cheap};
  for (const Dataflow::Operation& operation : layout.flow().operations) {
    if (!operation.cheap || operation.call.output.shape.back() != 4 * 64) continue;
    const graph::Origin cut = operation.origin + 1;
    plan.stages = {{0, cheap}, {cut, cheap}};
    const CutSearch search{layout.flow(),
                           {static_cast<graph::Origin>(job_.model->nodes.size()), {cut}, 2, plan.devices[0]}};
    const double estimate = search.fastest(std::array{room, room}).value().back().estimated_bytes;
    const memory::Footprint real = layout.lay_out(plan).fit.memory.back();
    EXPECT_GE(estimate,
              (real.total() - real[memory::Use::workspace] - real[memory::Use::links]).count() * 0.95)
        << cut;
    return;
  }
  FAIL() << "no activation is cheap";
}

TEST_F(Choices, TightCapsGetALeanerScheduleBeforeAnyProductIsRepeated) {
  const TestJob job = TestJob::gpt({.layers = 8, .width = 256, .vocabulary = 256, .positions = 128}, 16);
  TrainingChoices plain = job.choices({1_GiB, 1_GiB}, "1f1b", 8);
  plain.recomputation = cheap;
  const Fit fit = job.plan(plain).fit;
  const Bytes capacity = fit.memory[0].total() - Bytes{fit.memory[0][memory::Use::activations].count() / 8};
  const Fit lean = job.plan(job.choices({capacity, capacity}, "", 8)).fit;
  EXPECT_EQ(std::ranges::count(recomputations_of(lean.plan), all), 0);
  EXPECT_LT(lean.seconds, job.plan(job.choices({capacity, capacity}, "1f1b", 8)).fit.seconds);
}

TEST_F(Choices, ASlowerDeviceGetsLessWork) {
  TrainingChoices choices = job_.choices({1_GiB, 1_GiB}, "1f1b", 8);
  choices.hints.slowdowns = {1, 3};
  const Fit fit = job_.plan(choices).fit;
  EXPECT_NEAR(fit.busy_seconds[1] / fit.busy_seconds[0], 1, 0.2);
  EXPECT_GT(fit.plan.stages[1].first_node, job_.model->nodes.size() * 2 / 3);
}

TEST_F(Choices, UnevenCapsFitWhatAnEvenSplitCannot) {
  TrainingChoices choices = job_.choices({1_GiB, 1_GiB}, "1f1b", 8);
  const Bytes own = smallest_unit(job_, choices, {3, 1});
  choices.cuts = {"h2.ln1"};
  EXPECT_LT(own * 4, smallest_unit(job_, choices, {3, 1}) * 3);
}

TEST_F(Choices, ARefusalSaysWhatIsMissingAndWhatWouldFit) {
  TrainingChoices choices = job_.choices({3_MiB, 3_MiB}, "", 1);
  try {
    job_.plan(choices);
    FAIL() << "it fits";
  } catch (const PlanDoesNotFit& no_fit) {
    EXPECT_THAT(no_fit.what(), testing::HasSubstr(to_string(no_fit.closest().missing()) + " missing"));
    EXPECT_THAT(training_suggestions(job_.objective, job_.examples, choices, no_fit.closest()),
                testing::IsSupersetOf(
                    {testing::HasSubstr("with --micro-batches"), testing::HasSubstr("KiB on device 0")}));
    for (std::size_t rank = 0; rank < 2; ++rank)
      choices.devices[rank].capacity = no_fit.closest().memory[rank].total();
    EXPECT_TRUE(job_.plan(choices).fit.fits());
  }
}

TEST_F(Choices, AProfileTakesThePlaceOfEstimates) {
  // One that says that the first quarter of the nodes take ten times as long as the rest.
  const Dataflow flow = job_.objective.training_flow(job_.examples, 1);
  Profile profile{host_devices({1_GiB}).front(), {{1, std::vector<Profile::Node>(job_.model->nodes.size())}}};
  const auto quarter = static_cast<graph::Origin>(job_.model->nodes.size() / 4);
  double step_seconds = 0;
  for (const Dataflow::Operation& operation : flow.operations) {
    const double seconds = operation.origin < quarter ? 0.1 : 0.01;
    profile.samples[0].nodes[operation.origin].timings[static_cast<int>(flow.phase_of(operation))] +=
        {seconds, operation.cost};
    step_seconds += 8 * seconds;
  }
  TrainingChoices choices = job_.choices({1_GiB}, "1f1b", 8);
  choices.hints.profile = std::make_shared<const Profile>(profile);
  EXPECT_NEAR(job_.plan(choices).fit.seconds / step_seconds, 1, 0.05);
  choices.devices.push_back(choices.devices.front());
  EXPECT_LT(job_.plan(choices).fit.plan.stages[1].first_node, quarter);
}

}  // namespace
}  // namespace troupe::pipeline
