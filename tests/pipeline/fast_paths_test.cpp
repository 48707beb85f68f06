#ifdef TROUPE_CUDA_DOUBLE

#include <gmock/gmock.h>

#include "cuda_double/control.h"
#include "pipeline/layouts.h"

namespace troupe::pipeline {
namespace {

using cuda_double::Call;
using cuda_double::Gpus;

TrainingConfig config_of_steps(std::string_view devices, std::int64_t steps) {
  TrainingConfig config = short_config(devices);
  config.training.steps = steps;
  return config;
}

TEST(FastPathsOnTheDouble, GraphsChangeNoBitAndCanBeDoneWithout) {
  constexpr std::array lists{"cuda:0,cuda:1", "cuda:0,cuda:0", "cuda:1,cpu,cuda:0,cuda:2"};
  for (std::uint64_t seed = 0; seed < lists.size(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random{seed};
    const SharedModel model = graph::random_model(seed);
    TrainingConfig config = config_of_steps(lists[seed], 16);
    // The planner would leave so small a model to the host.
    config.choices.cuts = random_cuts(*model, static_cast<int>(config.choices.devices.size()) - 1, random);
    const auto trained = [&](Gpus& gpus) {
      const Tensors result = train(model, graph::random_batch(seed, 30), config);
      return std::pair{result, gpus.count(Call::replay)};
    };
    std::optional<Gpus> gpus{cuda_double::Options{.count = 4, .seed = seed}};
    const auto [replayed, replay_count] = trained(*gpus);
    EXPECT_GT(replay_count, gpus->count(Call::instantiate));

    gpus.emplace(cuda_double::Options{.count = 4, .seed = seed}).fail(Call::instantiate);
    const auto [interrupted, fewer] = trained(*gpus);
    EXPECT_EQ(difference(interrupted, replayed), 0);
    EXPECT_LT(fewer, replay_count);

    const auto [plain, none] =
        trained(gpus.emplace(cuda_double::Options{.count = 4, .seed = seed, .fast_paths = false}));
    EXPECT_LT(difference(plain, replayed), 1e-5);
    EXPECT_EQ(none, 0);
  }
}

TEST(FastPathsOnTheDouble, ReplayedRequestsGetTheirOwnAnswersAndFaults) {
  const Gpus gpus;
  const SharedModel model = graph::random_model(3);
  Server server{model, {.devices = devices_named("cuda:0,cuda:1"), .micro_batches = 5}};
  for (std::uint64_t seed = 0; seed < 16; ++seed) {
    const Tensors inputs = graph::random_batch(seed, 5);
    if (seed == 13) {
      inputs.at("tokens").values<std::int64_t>()[0] = 1000;
      EXPECT_THROW(submit(server, inputs).get(), Refusal);
    } else {
      EXPECT_LE(difference(submit(server, inputs).get(), interpret(*model, inputs)), 1e-4);
    }
  }
  EXPECT_GT(gpus.count(Call::replay), gpus.count(Call::instantiate));
}

TEST(FastPathsOnTheDouble, InputsCanOvertakeEarlierKernels) {
  // Whether they do in one run depends on the threads' timing.
  int overlaps = 0;
  for (std::uint64_t seed = 0; seed < 200 && overlaps == 0; seed += 2) {
    const Gpus gpus{{.seed = seed}};
    train(graph::random_model(2), graph::random_batch(2, 20), config_of_steps("cuda:0", 8));
    overlaps = gpus.count(Call::overlap);
  }
  EXPECT_GT(overlaps, 0);
}

TEST(FastPathsOnTheDouble, ASteadyStepNeverWaitsOrAllocates) {
  for (const char* devices : {"cuda:0", "cuda:0,cuda:0", "cuda:0,cuda:1"}) {
    const auto counts_after = [&](std::int64_t steps) {
      const Gpus gpus;
      train(graph::random_model(2), graph::random_batch(2, 20), config_of_steps(devices, steps));
      return std::array{gpus.count(Call::synchronize), gpus.count(Call::allocate), gpus.count(Call::pin),
                        gpus.count(Call::instantiate)};
    };
    // Two steps are in flight, each with its own graphs for lookups, captured at their second use.
    EXPECT_EQ(counts_after(16), counts_after(4)) << devices;
  }
}

TEST(FastPathsOnTheDouble, LookupsAndTheLossAreReplayedWithTheRest) {
  const auto plain_launches_after = [](std::int64_t steps) {
    const Gpus gpus;
    train(graph::random_model(2), graph::random_batch(2, 20), config_of_steps("cuda:0", steps));
    return gpus.load().launches - gpus.count(Call::replay) - gpus.count(Call::copy);
  };
  EXPECT_EQ(plain_launches_after(16), plain_launches_after(4));
}

TEST(FastPathsOnTheDouble, MixedPrecisionAgreesWithTheHost) {
  for (std::uint64_t seed = 0; seed < 4; ++seed) {
    const Gpus gpus{{.seed = seed}};
    const auto trained = [&](std::string_view devices) {
      TrainingConfig config = short_config(devices);
      config.choices.precision = seed % 2 == 0 ? Precision::bf16 : Precision::tf32;
      return train(graph::random_model(seed), graph::random_batch(seed, 20), config);
    };
    EXPECT_THAT(difference(trained("cuda:0,cuda:1"), trained("cpu")),
                testing::AllOf(testing::Gt(0), testing::Lt(1e-2)))
        << seed;
  }
}

TEST(FastPathsOnTheDouble, AFailedReplayEndsTrainingOnTheOnlyGpu) {
  Gpus gpus;
  gpus.fail(Call::replay, 3);
  EXPECT_THROW(train(graph::random_model(1), graph::random_batch(1, 10), config_of_steps("cuda:0", 8)),
               Error);
}

}  // namespace
}  // namespace troupe::pipeline

#endif
