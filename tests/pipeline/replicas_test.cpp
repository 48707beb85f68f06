// Replicas, against one device.

#include "pipeline/schedule/replicas.h"

#include <fmt/ranges.h>

#include "pipeline/compile/layout/shards.h"
#include "pipeline/layouts.h"
#include "rebalance/ladder.h"
#include "support/throws.h"

#ifdef TROUPE_CUDA_DOUBLE
#include "cuda_double/control.h"
#endif

namespace troupe::pipeline {
namespace {

TrainingConfig replicated(std::string_view devices, int replicas) {
  TrainingConfig config = short_config(devices);
  config.choices.replicas = replicas;
  return config;
}

std::string hosts_list(std::uint64_t count, const std::string& each = "cpu") {
  return fmt::format("{}", fmt::join(std::vector(count, each), ","));
}

/// So small that a random model's gradients fill several buckets.
const std::string small_host = "cpu@1MiB";

TEST(Replicas, TrainAsOnePipelineDoesAndToTheSameBitsUnderAnyCuts) {
  for (std::uint64_t seed = 0; seed < seed_count(12); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random{seed};
    const SharedModel model = graph::random_model(seed);
    const Tensors data = graph::random_batch(seed, 25);
    const int replicas = 2 + static_cast<int>(seed % 3);
    const Tensors unsplit = train(model, data, replicated(hosts_list(replicas), replicas));
    EXPECT_LE(difference(unsplit, train(model, data, short_config("cpu"))), 1e-6);

    TrainingConfig config = replicated(hosts_list((seed % 4 == 3 ? 1 : 2) * replicas, small_host), replicas);
    config.choices.schedule = std::string{schedule_kinds()[seed % schedule_kinds().size()]};
    config.choices.recomputation = all_recomputations[random() % 3];
    if (std::ssize(config.choices.devices) > replicas) config.choices.cuts = random_cuts(*model, 1, random);
    ShuffledRuntime shuffled{seed};
    EXPECT_EQ(difference(train(model, data, config, shuffled.get()), unsplit), 0);
  }
}

TEST(Replicas, SendMostGradientsBeforeTheirBackwardPassEnds) {
  TrainingConfig config = replicated(hosts_list(3, "cpu@16MiB"), 3);
  config.choices.optimizer.clip_norm.reset();
  const PlannedJob planned{ladder(8, 64), ladder_data(25, 64), config};
  const GlobalOrder& order = *planned.job.plan().step.global_order;
  Bytes sent;
  Bytes sent_early;
  for (const auto& [part, item] : order.entries) {
    const Program& program = *order.parts[part].program;
    if (item.kind == Item::Kind::task) {
      if (const Task& task = program.tasks[item.index]; task.pass && task.stage == 0) sent_early = sent;
    } else if (const Transfer& transfer = program.transfers[item.index];
               transfer.from == 0 && transfer.to != caller &&
               !program.holds_up_passes(transfer.pieces.front().source)) {
      sent += transfer.size();
    }
  }
  EXPECT_GE(sent, Bytes{8 * 64 * 64 * sizeof(float) * 5 / 8});
  EXPECT_GE(sent_early * 5, sent * 4);
}

TEST(Replicas, GiveUpTheirBucketsRatherThanNotFit) {
  const PlannedJob roomy{ladder(64, 64), ladder_data(25, 64), replicated("cpu@8MiB,cpu@8MiB", 2)};
  const auto has_buckets = [](const TrainingPlan& plan) {
    return plan.step.global_order->parts.back().program->tasks.front().bucket > 0;
  };
  TrainingPlan plan = roomy.job.plan();
  ASSERT_TRUE(has_buckets(plan));
  while (has_buckets(plan)) {
    for (Device& device : plan.fit.plan.devices)
      device.capacity = std::ranges::max(plan.fit.memory, {}, &memory::Footprint::total).total() - Bytes{1};
    plan = roomy.job.problem().lay_out(plan.fit.plan);
    ASSERT_TRUE(plan.fit.fits());
  }
}

TEST(Replicas, ReadLargeInputsInPlaceWithTheSameResult) {
  // At the odd width, most micro-batches start at an address that a stage cannot borrow.
  for (const std::int64_t width : {64, 65}) {
    const auto model = ladder(2, width);
    model->add_node("flipped", [](const graph::FormulaModel::Scope& scope) {
      return scope["layer1"] * flip(scope["x"], 1);
    });
    model->outputs = {"flipped"};
    const Tensors data = ladder_data(700, width);
    TrainingConfig small = short_config("cpu");
    TrainingConfig large = replicated("cpu,cpu,cpu,cpu", 2);
    small.training.batch_size = large.training.batch_size = 300;
    small.choices.micro_batches = 10;
    large.choices.cuts = {"layer1"};
    EXPECT_LE(difference(train(model, data, large), train(model, data, small)), 1e-6);
  }
}

TEST(Replicas, GiveTheSameBitsHoweverMuchTheWaitingThreadHelps) {
  // One replica has two micro-batches and the other one, each tall enough to share.
  const auto model = ladder(2, 64);
  const Tensors data = ladder_data(600, 64);
  TrainingConfig uneven = replicated("cpu,cpu", 2);
  TrainingConfig alone = short_config("cpu");
  uneven.training.batch_size = alone.training.batch_size = 600;
  uneven.choices.micro_batches = alone.choices.micro_batches = 3;
  const auto first = train(model, data, uneven);
  EXPECT_EQ(difference(train(model, data, uneven), first), 0);
  EXPECT_LE(difference(first, train(model, data, alone)), 1e-6);
}

TEST(Replicas, ShareTheOptimizersStateAndTakeItAlongWhenTheyMove) {
  const SharedModel model = graph::random_model(3);
  const Tensors data = graph::random_batch(3, 25);
  const auto moments_by_replica = [&](const TrainingConfig& config) {
    const PlannedJob planned{model, data, config};
    std::vector<double> sizes(config.choices.replicas);
    for (const StateTensor& tensor : planned.job.plan().state) {
      if (tensor.key.kind == StateKey::Kind::moment)
        sizes[planned.job.plan().fit.plan.schedule.replica_of(tensor.stage)] +=
            static_cast<double>(tensor.type.bytes().count());
    }
    return sizes;
  };
  TrainingConfig config = replicated("cpu,cpu,cpu,cpu", 2);
  const double whole = moments_by_replica(short_config("cpu,cpu")).front();
  for (const double share : moments_by_replica(config)) EXPECT_NEAR(share / whole, 0.5, 0.05);

  config.training.steps = 6;
  const Meddler shrink_and_grow = [](StepRunner& runner, std::int64_t step) {
    if (step == 0) runner.set_devices(devices_named("cpu,cpu"));
    EXPECT_REFUSAL("cannot be dealt out", runner.set_devices(devices_named("cpu,cpu,cpu")));
    if (step == 2) runner.set_devices(devices_named(hosts_list(6)));
  };
  EXPECT_EQ(
      difference(train(model, data, config, actors::threads(), shrink_and_grow), train(model, data, config)),
      0);
}

TEST(Replicas, GetMicroBatchesByTheirSpeed) {
  const SharedModel model = graph::random_model(1);
  const Tensors data = graph::random_batch(1, 25);
  TrainingConfig config = replicated("cpu,cpu", 2);
  config.choices.devices.back().threads = 3;
  const std::vector<Chain> chains = chains_of(PlannedJob(model, data, config).job.plan().fit.plan.schedule);
  EXPECT_EQ(chains.front().schedule.micro_batch_count, 1);
  EXPECT_EQ(chains.back().schedule.micro_batch_count, 3);
  EXPECT_LE(difference(train(model, data, config), train(model, data, short_config("cpu"))), 1e-6);
}

TEST(Replicas, HaveShardsThatCoverEachWeightOnce) {
  for (const int replicas : {1, 2, 3, 16, 40}) {
    ShardDealer dealer{replicas};
    for (const std::int64_t count : {0, 1, 9, 1000, 4097}) {
      std::int64_t covered = 0;
      std::set<int> owners;
      for (const Shard& shard : dealer.deal(count)) {
        EXPECT_EQ(shard.first, std::exchange(covered, covered + shard.count));
        EXPECT_TRUE(shard.count > 0 && shard.replica < replicas && owners.insert(shard.replica).second);
      }
      EXPECT_EQ(covered, count);
    }
  }
}

void expect_replicas_serve(std::uint64_t seed, std::string_view list, actors::Runtime& runtime,
                           double tolerance) {
  SCOPED_TRACE(seed);
  const SharedModel model = graph::random_model(seed);
  const int micro_batches = 1 + static_cast<int>(seed % 5);
  Server alone{model, {.devices = devices_named("cpu"), .micro_batches = micro_batches}};
  Server server{
      model, {.devices = devices_named(list), .micro_batches = micro_batches, .replicas = 2}, runtime};
  std::vector<std::pair<Tensors, std::future<Tensors>>> requests;
  for (const int rows : {7, 1, 12, 7, 1, 12, 12, 7, 7, 7}) {
    const Tensors inputs = graph::random_batch(seed + requests.size(), rows);
    requests.emplace_back(inputs, submit(server, inputs));
  }
  for (auto& [inputs, outputs] : requests)
    EXPECT_LE(difference(outputs.get(), submit(alone, inputs).get()), tolerance);
  EXPECT_TRUE(micro_batches < 3 || server.drain().back().planned_seconds > 0);
}

TEST(Replicas, ServeAsOneDeviceDoes) {
  for (std::uint64_t seed = 0; seed < seed_count(10); ++seed) {
    ShuffledRuntime shuffled{seed};
    expect_replicas_serve(seed, hosts_list(2 + seed % 3 * 2),
                          seed % 2 == 0 ? shuffled.get() : actors::threads(), 0);
  }
}

#ifdef TROUPE_CUDA_DOUBLE
TEST(Replicas, OnGpusAgreeWithTheHost) {
  for (std::uint64_t seed = 0;
       const char* list : {"cuda:0-3", "cuda:0-3", "cuda:0,cuda:1,cuda:1,cuda:0", "cuda:0,cpu"}) {
    const cuda_double::Gpus gpus{{.count = 4, .seed = ++seed}};
    const SharedModel model = graph::random_model(seed);
    const Tensors data = graph::random_batch(seed, 25);
    EXPECT_LE(difference(train(model, data, replicated(list, 2)), train(model, data, short_config("cpu"))),
              1e-4);
    if (seed < 4) expect_replicas_serve(seed, list, actors::threads(), 1e-4);
  }
}

/// The double runs the streams in a seeded order, so a missing wait between them changes the result.
TEST(Replicas, OnGpusExchangeBucketsWhileTheyCompute) {
  const SharedModel model = ladder(3, 256);
  const Tensors data = ladder_data(25, 256);
  const Tensors expected = train(model, data, short_config("cpu"));
  for (const int replicas : {2, 3}) {
    const cuda_double::Gpus gpus{{.count = replicas, .seed = static_cast<std::uint64_t>(replicas)}};
    EXPECT_LE(difference(train(model, data, replicated(fmt::format("cuda:0-{}", replicas - 1), replicas)),
                         expected),
              1e-4);
  }
}
#endif

}  // namespace
}  // namespace troupe::pipeline
