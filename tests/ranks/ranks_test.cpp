// Pipelines across ranks, against one device in one process. mpi/ has MPI itself.

#include "pipeline/layouts.h"
#include "ranks/threaded_ranks.h"
#include "rebalance/ladder.h"
#include "support/throws.h"

#ifdef TROUPE_CUDA_DOUBLE
#include "cuda_double/control.h"
#endif

namespace troupe::pipeline {
namespace {

Tensors train_on_ranks(const SharedModel& model, const Tensors& data, const TrainingConfig& config,
                       const Meddler& meddle = {}) {
  Tensors result;
  leading(config.choices.devices.size(), training_follower(model, config),
          [&](const std::shared_ptr<Peers>& peers) {
            result = train(model, data, config, actors::threads(), meddle, peers);
          });
  return result;
}

/// Half-way, the last rank gives up its stages, and later may get some again. Returns the bytes that moved.
Bytes expect_ranks_train_alike(std::uint64_t seed, std::string_view list, double tolerance) {
  SCOPED_TRACE(fmt::format("seed {} on {}", seed, list));
  const SharedModel model = graph::random_model(seed);
  const Tensors data = graph::random_batch(seed, 25);
  TrainingConfig alone = short_config("cpu");
  alone.training.steps = 6;
  TrainingConfig config = alone;
  config.choices.devices = devices_named(list);
  config.choices.schedule = seed % 2 == 0 ? "1f1b" : "zb-v";
  Bytes moved;
  const Meddler shrink_and_grow = [&](StepRunner& trainer, std::int64_t step) {
    if (step == 0) trainer.set_devices(parse_devices(list.substr(0, list.rfind(','))));
    if (step == 2) trainer.set_devices(parse_devices(list));
    if (step != 5) return;
    const std::vector<Rebalance> rebalances = trainer.statistics().rebalances;
    ASSERT_EQ(rebalances.size(), 2);
    moved = rebalances.front().moved + rebalances.back().moved;
  };
  EXPECT_LE(difference(train_on_ranks(model, data, config, shrink_and_grow), train(model, data, alone)),
            tolerance);
  return moved;
}

/// Requests of several shapes are in flight at once, and a bad one among them fails alone.
void expect_ranks_serve_alike(std::uint64_t seed, std::string_view list, double tolerance) {
  SCOPED_TRACE(fmt::format("seed {} on {}", seed, list));
  const SharedModel model = graph::random_model(seed);
  // The first stage is empty, so it is another rank that meets the bad token.
  PipelineOptions options{
      .devices = devices_named(list), .micro_batches = 3, .cuts = {model->nodes.front().name}};
  if (options.devices.size() > 2) options.cuts.push_back(model->nodes[model->nodes.size() / 2].name);
  Server alone{model, {.devices = devices_named("cpu"), .micro_batches = 3}};
  leading(options.devices.size(), serving_follower(model, options), [&](const std::shared_ptr<Peers>& peers) {
    Server server{model, options, actors::threads(), {}, peers};
    const Tensors bad = graph::random_batch(seed, 7);
    bad.at("tokens").values<std::int64_t>().back() = 999;
    std::future<Tensors> refused = submit(server, bad);
    std::vector<std::pair<Tensors, std::future<Tensors>>> requests;
    for (const int rows : {7, 1, 12, 7, 12, 1}) {
      const Tensors inputs = graph::random_batch(seed + requests.size(), rows);
      requests.emplace_back(inputs, submit(server, inputs));
    }
    EXPECT_REFUSAL("the index 999 is out of range", refused.get());
    for (auto& [inputs, outputs] : requests)
      EXPECT_LE(difference(outputs.get(), submit(alone, inputs).get()), tolerance);
  });
}

TEST(AcrossRanks, TrainingAndRebalancingChangeNoBit) {
  EXPECT_GT(expect_ranks_train_alike(0, "cpu,cpu", 0) + expect_ranks_train_alike(1, "cpu,cpu,cpu", 0),
            Bytes{});
}

TEST(AcrossRanks, ReplicasGiveTheBitsThatTheyDoAsThreads) {
  const SharedModel model = graph::random_model(4);
  const Tensors data = graph::random_batch(4, 25);
  TrainingConfig config = short_config("cpu@1MiB,cpu@1MiB,cpu@1MiB,cpu@1MiB");  // So buckets are small.
  config.choices.replicas = 2;
  EXPECT_EQ(difference(train_on_ranks(model, data, config), train(model, data, config)), 0);
}

TEST(AcrossRanks, ServingChangesNoBit) { expect_ranks_serve_alike(2, "cpu,cpu,cpu", 0); }

TEST(AcrossRanks, PackedWeightsMoveBetweenRanks) {
  const SharedModel model = ladder(6, 64);
  const Tensors inputs = ladder_data(7, 64);
  const PipelineOptions options{.devices = devices_named("cpu,cpu,cpu"), .micro_batches = 1};
  leading(3, serving_follower(model, options), [&](const std::shared_ptr<Peers>& peers) {
    Server server{model, options, actors::threads(), {}, peers};
    const Tensors before = submit(server, inputs).get();
    EXPECT_LE(difference(before, interpret(*model, inputs)), 1e-5);
    server.set_devices(parse_devices("cpu,cpu"));
    EXPECT_EQ(difference(submit(server, inputs).get(), before), 0);
    EXPECT_GT(server.statistics().rebalances.at(0).moved, Bytes{});
  });
}

TEST(AcrossRanks, EachRankReadsOnlyItsOwnWeights) {
  constexpr std::int64_t width = 64;
  constexpr std::size_t sampled_bytes_max = 12 * width * sizeof(float);  // To tell a table of sines.
  const TrainingConfig config = short_config("cpu,cpu");
  std::array<std::set<graph::ParameterIndex>, 2> read;
  std::array<std::set<graph::ParameterIndex>, 2> owned;
  on_ranks(2, [&](RankGroup& group, int rank) {
    const std::shared_ptr<graph::FormulaModel> model = ladder(6, width);
    for (graph::ParameterIndex index = 0; graph::ModelParameter & parameter : model->parameters) {
      parameter.read = [&own = read[rank], index = index++, original = parameter.read,
                        total = std::make_shared<std::size_t>()](std::size_t offset,
                                                                 std::span<std::byte> part) {
        *total += part.size();
        if (*total > sampled_bytes_max) own.insert(index);
        original(offset, part);
      };
    }
    group.agree({});
    if (rank != 0) return group.follow(training_follower(model, config));
    PlannedJob planned{model, ladder_data(10, width), config,
                       {},    actors::threads(),      group.peers(std::chrono::minutes{1})};
    for (const StateTensor& tensor : planned.job.start().plan().state) {
      if (tensor.key.kind == StateKey::Kind::weight) owned[tensor.stage].insert(tensor.key.parameter);
    }
  });
  EXPECT_EQ(read, owned);
  EXPECT_NE(read[0], read[1]);
}

TEST(AcrossRanks, EvaluationIsCompiledOnEveryRankWhenItIsAskedFor) {
  const SharedModel model = graph::random_model(2);
  const Tensors data = graph::random_batch(2, 25);
  const auto evaluating = [&](std::vector<double>& losses) -> Meddler {
    return [&](StepRunner& runner, std::int64_t step) {
      const io::StoredTensors other = stored_all(graph::random_batch(2, 7 + step % 2));
      losses.push_back(
          runner.evaluate(TrainingConfig{}.examples_of(*model, other, TrainingConfig{}.loss_for(other)))
              .loss);
    };
  };
  std::vector<double> alone;
  std::vector<double> shared;
  EXPECT_EQ(difference(train_on_ranks(model, data, short_config("cpu,cpu"), evaluating(shared)),
                       train(model, data, short_config("cpu"), actors::threads(), evaluating(alone))),
            0);
  EXPECT_EQ(shared, alone);
}

TEST(AcrossRanks, BatchesOfOtherShapesAreCompiledOnEveryRank) {
  const SharedModel model = graph::random_model(2);
  const auto losses_on = [&](std::string_view devices, const std::shared_ptr<Peers>& peers) {
    TrainingJob job{model, short_config(devices), peers};
    job.define(stored_all(graph::random_batch(2, 10)), false);
    for (const std::int64_t rows : {10, 7, 3, 10, 21, 7}) {
      job.start_step(job.examples_of(stored_all(graph::random_batch(2, rows))), std::nullopt);
      job.finish_steps(1);
    }
    job.finish_steps(0);
    return job.history().losses;
  };
  leading(2, training_follower(model, short_config("cpu,cpu")), [&](const std::shared_ptr<Peers>& peers) {
    EXPECT_EQ(losses_on("cpu,cpu", peers), losses_on("cpu", nullptr));
  });
}

TEST(AcrossRanks, RefusesWhatDoesNotSuitTheRanks) {
  on_ranks(3, [](RankGroup& group, int rank) {
    EXPECT_REFUSAL(R"(disagree on --seed: rank 2 has "1", and rank 0 has "0")",
                   group.agree({{"--seed", rank == 2 ? "1" : "0"}}));
  });
  const SharedModel model = graph::random_model(0);
  const Tensors data = graph::random_batch(0, 10);
  const TrainingConfig config = short_config("cpu,cpu");
  const auto lead = [&](const std::shared_ptr<Peers>& peers) {
    train(model, data, config, actors::threads(), {}, peers);
  };
  EXPECT_REFUSAL("the list has 2 devices, but there are 3 ranks",
                 leading(3, training_follower(model, config), lead));
  EXPECT_REFUSAL("rank 1: the model compiles to other programs",
                 leading(2, training_follower(model, TrainingConfig{}), lead));

  train_on_ranks(model, data, short_config("cpu,cpu,cpu"), [](StepRunner& trainer, std::int64_t /*step*/) {
    EXPECT_REFUSAL("rank 2: the caps on cpu", trainer.set_devices(parse_devices("cpu,cpu,cpu@1000000GiB")));
    EXPECT_REFUSAL("rank 1 has cpu, and cannot change to cuda:0",
                   trainer.set_devices(parse_devices("cpu,cuda:0")));
  });
}

TEST(AcrossRanks, ARankThatLeavesFailsThePipeline) {
  const SharedModel model = graph::random_model(0);
  const TrainingConfig config = short_config("cpu,cpu,cpu");
  on_ranks(3, [&](RankGroup& group, int rank) {
    if (rank == 0) {
      EXPECT_ERROR("rank 2 has left the job", group.agree({});
                   train(model, graph::random_batch(0, 10), config, actors::threads(), {},
                         group.peers(std::chrono::minutes{1})));
      return;
    }
    group.agree({});
    if (rank == 1) group.follow(training_follower(model, config));
  });
}

#ifdef TROUPE_CUDA_DOUBLE

TEST(AcrossRanks, GpusAgreeWithTheHost) {
  Bytes moved;
  for (std::uint64_t seed = 0;
       const char* list : {"cuda:0,cuda:1,cuda:2", "cpu,cuda:1,cuda:0", "cuda:0,cpu"}) {
    const cuda_double::Gpus gpus{{.count = 3, .seed = ++seed}};
    moved += expect_ranks_train_alike(seed, list, 1e-4);
    expect_ranks_serve_alike(seed, list, 1e-4);
    EXPECT_EQ(gpus.count(cuda_double::Call::transfer) > 0, seed != 3);
  }
  EXPECT_GT(moved, Bytes{});
}

TEST(AcrossRanks, AJobThatIsDefinedAnewConnectsItsGpusAgain) {
  const cuda_double::Gpus gpus;
  const SharedModel model = graph::random_model(1);
  const Tensors data = graph::random_batch(1, 10);
  const TrainingConfig config = short_config("cuda:0,cuda:1");
  leading(2, training_follower(model, config), [&](const std::shared_ptr<Peers>& peers) {
    PlannedJob planned{model, data, config, {}, actors::threads(), peers};
    planned.job.start();
    TrainingLoop{planned.job, stored_all(data)}.run();
    const Tensor expected = train(model, data, short_config("cpu")).at("losses");
    EXPECT_NEAR(planned.job.history().losses.back(), expected.values<double>().back(), 1e-4);
  });
}

TEST(AcrossRanks, EachRankTakesTheGpuOfItsPlaceOnItsMachine) {
  const cuda_double::Gpus gpus;
  on_ranks(2, [](RankGroup& group, int rank) {
    group.agree({});
    if (rank != 0) return;
    EXPECT_EQ(group.default_devices(), parse_devices("cuda:0,cuda:1"));
  });
}

TEST(AcrossRanks, AFailureOnAnyGpuEndsTrainingAndLeaksNothing) {
  using cuda_double::Call;
  const SharedModel model = graph::random_model(1);
  const Tensors data = graph::random_batch(1, 10);
  const TrainingConfig config = short_config("cuda:0,cuda:1,cuda:2");
  for (const auto& [call, nth] : {std::pair{Call::allocate, 9},
                                  {Call::pin, 4},
                                  {Call::copy, 90},
                                  {Call::kernel, 300},
                                  {Call::join, 2},
                                  {Call::transfer, 20}}) {
    SCOPED_TRACE(static_cast<int>(call));
    cuda_double::Gpus gpus{{.count = 3, .seed = static_cast<std::uint64_t>(nth)}};
    gpus.fail(call, nth);
    EXPECT_THROW(train_on_ranks(model, data, config), Error);
  }
}

#endif

}  // namespace
}  // namespace troupe::pipeline
