// Whole pipelines that are rebalanced while they run, against ones that are left alone.

#include <latch>

#include "pipeline/layouts.h"
#include "pipeline/observe/report.h"
#include "rebalance/ladder.h"
#include "support/throws.h"

#ifdef TROUPE_CUDA_DOUBLE
#include "cuda_double/control.h"
#include "memory/devices.h"
#include "pipeline/runtime/capacities.h"
#endif

namespace troupe::pipeline {
namespace {

using namespace std::chrono_literals;
using Reason = Rebalance::Reason;

struct Outcome {
  Tensors results;  ///< As `train` gives them.
  Statistics statistics;
};

Outcome train_while(const SharedModel& model, const Tensors& data, const TrainingConfig& config,
                    const Meddler& meddle, actors::Runtime& runtime = actors::threads()) {
  Outcome outcome;
  outcome.results = train(model, data, config, runtime, [&](StepRunner& trainer, std::int64_t step) {
    meddle(trainer, step);
    if (step + 1 != config.training.steps) return;
    trainer.drain();
    outcome.statistics = trainer.statistics();
  });
  return outcome;
}

/// Changes to the next list after every other step.
Meddler going_through(std::vector<std::string> lists) {
  return [lists = std::move(lists)](StepRunner& trainer, std::int64_t step) {
    if (step % 2 == 0 && step / 2 < std::ssize(lists)) trainer.set_devices(parse_devices(lists[step / 2]));
  };
}

std::vector<Reason> reasons_of(const Statistics& statistics) {
  std::vector<Reason> reasons(statistics.rebalances.size());
  std::ranges::transform(statistics.rebalances, reasons.begin(), &Rebalance::reason);
  return reasons;
}

TrainingConfig config_for(std::string_view devices, std::int64_t steps) {
  TrainingConfig config = short_config(devices);
  config.training.steps = steps;
  config.pipeline.slowdown_patience = 0s;
  return config;
}

/// A layer of 64 takes 16 KiB, and 64 KiB with its gradient and AdamW's moments.
constexpr std::int64_t width = 64;
constexpr Bytes layer_bytes = 16_KiB;

TEST(Reports, ArriveWithoutADrainAndAddUpToThePlan) {
  PlannedJob planned{ladder(6, width), ladder_data(10, width), config_for("cpu,cpu", 3)};
  const StepRunner& trainer = planned.job.start();
  planned.loop.run();
  const auto has_worked = [](const StageReport& report) { return report.busy > 0s; };
  while (!std::ranges::all_of(trainer.statistics().stages, has_worked)) std::this_thread::yield();

  const Statistics statistics = trainer.statistics();
  memory::Footprint state;
  for (const StageReport& report : statistics.stages) {
    state += report.state;
    EXPECT_EQ(report.device_memory, planned.job.plan().fit.memory[report.stage]);
    EXPECT_EQ(report.device_peak, report.device_memory);
    EXPECT_GT(report.waiting, 0s);
  }
  EXPECT_EQ(state[memory::Use::weights], layer_bytes * 6);
  EXPECT_EQ(state[memory::Use::gradients], layer_bytes * 6);
  EXPECT_EQ(state[memory::Use::optimizer_state], layer_bytes * 12);
}

TEST(RebalancedTraining, ShrinkingGrowingGainingAndLosingLeaveEveryBitAsItWas) {
  const SharedModel model = ladder(12, width);
  const Tensors data = ladder_data(25, width);
  const TrainingConfig config = config_for("cpu@1MiB,cpu@1MiB", 11);
  const auto [results, statistics] =
      train_while(model, data, config,
                  going_through({"cpu@250KiB,cpu@1MiB", "cpu@1MiB,cpu@250KiB",
                                 "cpu@400KiB,cpu@400KiB,cpu@400KiB", "cpu@2MiB"}));
  EXPECT_EQ(difference(results, train(model, data, config)), 0);
  EXPECT_EQ(reasons_of(statistics),
            (std::vector{Reason::capacity, Reason::capacity, Reason::devices, Reason::devices}));
  for (std::int64_t step = 0; const Rebalance& rebalance : statistics.rebalances) {
    EXPECT_EQ(rebalance.step, step += 2);
    EXPECT_GT(rebalance.moved, Bytes{});
    EXPECT_LT(rebalance.moved, layer_bytes * 12 * 3);
  }
}

TEST(RebalancedTraining, TheReportListsTheChangeAndDescribesTheLastPlan) {
  TrainingConfig config = config_for("cpu,cpu", 2);
  config.choices.cuts = {"layer3"};
  PlannedJob planned{ladder(6, width), ladder_data(10, width), config};
  StepRunner& trainer = planned.job.start();
  planned.loop.run();
  EXPECT_REFUSAL("the present plan stays", trainer.set_devices(parse_devices("cpu")));  // The cut is fixed.
  trainer.set_devices(parse_devices("cpu@1000000,cpu"));
  const std::vector<StageReport> stages = trainer.drain();
  Report report{planned.job.problem().objective.model(), planned.job.plan().fit, planned.job.plan().state, 4};
  report.measure(1, stages, trainer.statistics().rebalances);

  std::string json = to_json(report);
  std::erase_if(json, [](char letter) { return letter == ' ' || letter == '\n'; });
  EXPECT_TRUE(json.find(R"("devices":[{"name":"cpu","capacity_bytes":1000000,)") != std::string::npos)
      << json;
  EXPECT_TRUE(json.find(R"("rebalances":[{"step":2,"reason":"capacity","moved_bytes":0,"pause_seconds":)") !=
              std::string::npos)
      << json;
}

TEST(RebalancedTraining, AnyModelScheduleAndOrderOfMessagesKeepsEveryBit) {
  for (std::uint64_t seed = 0; seed < schedule_kinds().size(); ++seed) {
    SCOPED_TRACE(seed);
    const SharedModel model = graph::random_model(seed);
    const Tensors data = graph::random_batch(seed, 25);
    TrainingConfig config = config_for("cpu,cpu", 7);
    config.choices.schedule = std::string{schedule_kinds()[seed]};
    config.choices.micro_batches = 6;
    ShuffledRuntime shuffled{seed};
    const auto [results, statistics] =
        train_while(model, data, config, going_through({"cpu,cpu,cpu", "cpu", "cpu,cpu"}),
                    seed % 2 == 0 ? shuffled.get() : actors::threads());
    EXPECT_EQ(difference(results, train(model, data, config)), 0);
    EXPECT_EQ(statistics.rebalances.size(), 3);
  }
}

TEST(RebalancedTraining, TheSplitAndTheThreadsThatWereChosenAreKept) {
  TrainingConfig config = config_for("cpu,cpu", 3);
  config.choices.micro_batches = 0;
  for (Device& device : config.choices.devices) device.threads = 3;
  PlannedJob planned{ladder(6, width), ladder_data(10, width), config};
  const std::vector<std::int64_t> rows = planned.job.plan().step.rows;
  StepRunner& trainer = planned.job.start();
  for (const char* list : {"cpu", "cpu,cpu,cpu"}) {
    trainer.set_devices(parse_devices(list));
    EXPECT_EQ(planned.job.plan().step.rows, rows);
    EXPECT_EQ(planned.job.plan().fit.plan.devices.size(), parse_devices(list).size());
    for (const Device& device : planned.job.plan().fit.plan.devices) EXPECT_EQ(device.threads, 3);
  }
}

TEST(RebalancedTraining, WhatCannotBeDoneLeavesThePlanInForce) {
  const SharedModel model = ladder(6, width);
  const Tensors data = ladder_data(25, width);
  const TrainingConfig config = config_for("cpu@1MiB,cpu@1MiB", 3);
  const auto [results, statistics] =
      train_while(model, data, config, [](StepRunner& trainer, std::int64_t /*step*/) {
        EXPECT_REFUSAL("the present plan stays, because training does not fit",
                       trainer.set_devices(parse_devices("cpu@100KiB,cpu@100KiB")));
        EXPECT_REFUSAL("there is no cuda:9", trainer.set_devices(parse_devices("cuda:9")));
        EXPECT_REFUSAL("the device list is empty", trainer.set_devices({}));
        trainer.set_devices(parse_devices("cpu@1MiB,cpu@1MiB"));
      });
  EXPECT_EQ(difference(results, train(model, data, config)), 0);
  EXPECT_TRUE(statistics.rebalances.empty());
}

TEST(RebalancedTraining, ADeviceThatIsFarSlowerThanPlannedIsRelieved) {
  TrainingConfig config = config_for("cpu,cpu", 100'000);
  config.choices.hints.slowdowns = {1, 5};  // In truth they are equal.
  config.pipeline.slowdown_patience = 50ms;
  // With fewer rows, messages would take most of a step, and new cuts would gain too little.
  config.training.batch_size = 1024;
  config.choices.micro_batches = 8;
  TrainingJob job{ladder(24, width), config};
  graph::Origin first_cut = 0;
  const auto is_relieved = [&] {
    return job.plan().fit.plan.stages[1].first_node < first_cut && !job.statistics().rebalances.empty();
  };
  TrainingLoop loop{job, stored_all(ladder_data(1024, width)), nullptr, {.should_stop = is_relieved}};
  first_cut = job.plan().fit.plan.stages[1].first_node;
  const StepRunner& trainer = job.start();
  ASSERT_FALSE(loop.run());
  EXPECT_EQ(trainer.statistics().rebalances.front().reason, Reason::slowdown);
}

TEST(RebalancedServing, NoRequestIsLostAndNoBitChanges) {
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    SCOPED_TRACE(seed);
    const SharedModel model = graph::random_model(seed);
    const PipelineOptions options{.devices = devices_named("cpu,cpu"),
                                  .micro_batches = 5 * static_cast<int>(seed % 2)};
    ShuffledRuntime shuffled{seed};
    Server calm{model, options};
    Server server{model, options, seed % 3 == 0 ? shuffled.get() : actors::threads()};
    std::vector<std::pair<std::future<Tensors>, std::future<Tensors>>> answers;
    for (const char* list : {"cpu,cpu,cpu", "cpu@8MiB", "cpu@9MiB", "cpu,cpu"}) {
      for (const int rows : {7, 40, 1, 12}) {
        const Tensors inputs = graph::random_batch(answers.size(), rows);
        answers.emplace_back(submit(server, inputs), submit(calm, inputs));
      }
      server.set_devices(parse_devices(list));
    }
    for (auto& [given, expected] : answers) EXPECT_EQ(difference(given.get(), expected.get()), 0);
    server.drain();
    EXPECT_EQ(reasons_of(server.statistics()),
              (std::vector{Reason::devices, Reason::devices, Reason::capacity, Reason::devices}));
  }
}

TEST(RebalancedServing, ALongRequestGoesOnUnderTheNewPlan) {
  const SharedModel model = ladder(6, width);
  const Tensors inputs = ladder_data(100, width);
  const PipelineOptions options{.devices = devices_named("cpu,cpu"), .micro_batches = 100};
  Server calm{model, options};
  std::latch changed{1};
  const Tensor output{inputs.at("x").type()};
  const memory::ByteSink held_back = [&](std::size_t offset, std::span<const std::byte> part) {
    changed.wait();
    std::ranges::copy(part, output.bytes().subspan(offset).begin());
  };
  Server server{model, options};
  server.submit(
      {.inputs = stored_all(inputs),
       .open_outputs = [&](const io::TensorTypes& /*types*/) { return OutputSinks{{"layer5", held_back}}; },
       .done = [](const std::exception_ptr& error) { EXPECT_FALSE(error); }});
  server.set_devices(parse_devices("cpu,cpu,cpu"));
  changed.count_down();
  server.drain();
  EXPECT_EQ(difference({{"layer5", output}}, submit(calm, inputs).get()), 0);
  EXPECT_LT(server.statistics().rebalances.at(0).step, 10);
  EXPECT_EQ(server.statistics().finished_count, 100);
}

TEST(RebalancedServing, AShapeThatDoesNotFitTheCutsMovesThem) {
  const SharedModel model = ladder(32, width, true);
  Server roomy{model, {.devices = devices_named("cpu"), .micro_batches = 1}};
  Server server{model, {.devices = devices_named("cpu@600KiB,cpu@600KiB"), .micro_batches = 1}};
  for (const int rows : {1, 14, 1, 14}) {
    const Tensors inputs = ladder_data(rows, width);
    EXPECT_EQ(difference(submit(server, inputs).get(), submit(roomy, inputs).get()), 0);
    EXPECT_REFUSAL("does not fit", submit(server, ladder_data(100, width)));
  }
  EXPECT_EQ(reasons_of(server.statistics()), std::vector{Reason::shape});
}

/// A ladder with two more layers. One reads the first weight by its columns, and the other reads the second
/// weight as a bias, but only in requests of one row.
SharedModel ladder_with_ties() {
  using Scope = graph::FormulaModel::Scope;
  const std::shared_ptr<graph::FormulaModel> model = ladder(4, width);
  model->add_node("tied",
                  [](const Scope& in) { return matmul(in["layer3"], transpose(in["weight0"], {1, 0})); });
  model->add_node("biased", [](const Scope& in) {
    return in.rows == 1 ? in["tied"] + mean(in["weight1"], {0}) : in["tied"] * 2;
  });
  model->outputs = {"biased"};
  return model;
}

/// After each list of devices, requests give what the interpreter does from the plain weights.
void expect_packed_weights_survive(const std::vector<std::string>& lists) {
  const SharedModel model = ladder_with_ties();
  Server server{model, {.devices = devices_named(lists.front()), .micro_batches = 1}};
  for (const std::string& list : lists) {
    if (&list != &lists.front()) server.set_devices(parse_devices(list));
    for (const int rows : {9, 3, 1, 9}) {
      const Tensors inputs = ladder_data(rows, width);
      EXPECT_LE(difference(submit(server, inputs).get(), interpret(*model, inputs)), 1e-5)
          << list << ", " << rows;
    }
  }
}

TEST(PackedWeights, AreThoseThatOnlyProductsReadAndAllAlike) {
  const auto packed = [](const std::vector<int>& requests, const std::vector<std::string>& cuts, int stage) {
    const SharedModel model = ladder_with_ties();
    Server server{
        model,
        {.devices = devices_named(cuts.empty() ? "cpu" : "cpu,cpu"), .micro_batches = 1, .cuts = cuts}};
    for (const int rows : requests) server.prepare(stored_all(ladder_data(rows, width)));
    std::vector<graph::ParameterIndex> parameters;
    for (const auto& [key, packing] : choose_packings(server.deployment()->programs, stage)) {
      if (packing) parameters.push_back(key.parameter);
    }
    return parameters;
  };
  using Parameters = std::vector<graph::ParameterIndex>;
  EXPECT_EQ(packed({9}, {}, 0), (Parameters{1, 2, 3}));
  EXPECT_EQ(packed({9, 1}, {}, 0), (Parameters{2, 3}));
  EXPECT_EQ(packed({9, 1}, {"layer3"}, 0), (Parameters{0, 1, 2}));
  EXPECT_EQ(packed({9, 1}, {"layer3"}, 1), (Parameters{0, 3}));
}

TEST(RebalancedServing, PackedWeightsSurviveNewShapesAndCuts) {
  expect_packed_weights_survive({"cpu", "cpu,cpu", "cpu,cpu,cpu,cpu", "cpu"});
}

TEST(RebalancedTraining, FrozenWeightsThatArePackedAreReadAsTheyWere) {
  const SharedModel model = ladder(4, width);
  const Tensors data = ladder_data(10, width);
  TrainingConfig config = config_for("cpu,cpu", 4);
  config.training.freeze = {"weight0", "weight2"};
  const Tensor first{model->parameters[0].type};
  const Outcome outcome = train_while(model, data, config, [&](StepRunner& trainer, std::int64_t step) {
    if (step == 0) trainer.set_devices(parse_devices("cpu,cpu,cpu"));
    if (step != 1) return;
    trainer.read({.parameter = 0}, [&](std::size_t offset, std::span<const std::byte> part) {
      std::ranges::copy(part, first.bytes().subspan(offset).begin());
    });
  });
  EXPECT_EQ(difference({{"weight0", first}}, {{"weight0", model->weights()[0]}}), 0);
  EXPECT_EQ(difference(outcome.results, train(model, data, config)), 0);
}

TEST(RebalancedServing, ShuttingDownMeanwhileEndsEveryRequest) {
  const SharedModel model = ladder(4, width);
  for (int seed = 0; seed < 20; ++seed) {
    ShuffledRuntime shuffled{static_cast<std::uint64_t>(seed)};
    std::future<Tensors> answer;
    {
      Server server{model, {.devices = devices_named("cpu,cpu")}, shuffled.get()};
      server.prepare(stored_all(ladder_data(4, width)));
      server.set_devices(parse_devices("cpu,cpu,cpu"));
      answer = submit(server, ladder_data(4, width));
      std::this_thread::sleep_for(30us * seed);  // Only varies how far it has come.
    }
    EXPECT_EQ(answer.wait_for(0s), std::future_status::ready);
  }
}

#ifdef TROUPE_CUDA_DOUBLE

using cuda_double::Call;
using cuda_double::Gpus;

TEST(RebalancedOnTheDouble, NoGpuExceedsItsCapacityAndNoBitChanges) {
  const SharedModel model = ladder(12, width);
  const Tensors data = ladder_data(25, width);
  const TrainingConfig config = config_for("cuda:0@440KiB,cuda:1@440KiB", 9);
  const Meddler meddle =
      going_through({"cuda:1@440KiB,cuda:0@440KiB", "cuda:0@250KiB,cuda:2@440KiB,cuda:1@250KiB",
                     "cuda:2@220KiB,cuda:2@220KiB,cuda:0@440KiB"});
  for (std::uint64_t seed = 0; seed < 2; ++seed) {
    const Gpus gpus{{.count = 3, .seed = seed}};
    const auto [results, statistics] = train_while(model, data, config, meddle);
    for (const int gpu : {0, 1, 2}) EXPECT_LE(gpus.peak(gpu), 440_KiB);
    EXPECT_EQ(statistics.rebalances.at(0).moved, layer_bytes * 12 * 3);
    EXPECT_GT(gpus.count(Call::peer_copy), 0);
    EXPECT_EQ(difference(results, train(model, data, config)), 0);
  }
}

TEST(RebalancedOnTheDouble, StateMovesBetweenGpusAndHostDevices) {
  const SharedModel model = graph::random_model(3);
  const Tensors data = graph::random_batch(3, 25);
  const Gpus gpus;
  const Outcome outcome =
      train_while(model, data, config_for("cpu,cuda:0", 7), going_through({"cuda:1,cpu", "cuda:0", "cpu"}));
  EXPECT_LE(difference(outcome.results, train(model, data, config_for("cpu", 7))), 1e-4);
}

TEST(RebalancedOnTheDouble, PackedWeightsReachGpusInTheirPlainOrder) {
  const Gpus gpus;
  expect_packed_weights_survive({"cpu,cpu", "cuda:0,cpu", "cpu,cuda:1", "cuda:0", "cpu"});
}

TEST(RebalancedOnTheDouble, AFailureDuringTheMoveEndsTrainingAndLeaksNothing) {
  const SharedModel model = ladder(4, width);
  const Tensors data = ladder_data(10, width);
  for (const int nth : {1, 5, 12, 13, 15}) {
    Gpus gpus;
    EXPECT_ERROR("out of memory", train_while(model, data, config_for("cuda:0@1MiB,cuda:1@1MiB", 4),
                                              [&](StepRunner& trainer, std::int64_t step) {
                                                if (step != 0) return;
                                                gpus.fail(Call::allocate, nth);
                                                trainer.set_devices(parse_devices("cuda:1@1MiB,cuda:0@1MiB"));
                                              }));
  }
}

TEST(RebalancedOnTheDouble, CapacityIsWhatLibrariesAndLinksLeaveAndWhatThePipelineHolds) {
  const Gpus gpus{{.memory = 64_MiB, .library_memory = 5_MiB}};
  const Bytes usable = 64_MiB - memory::gpu_margin(64_MiB);
  const SharedModel model = ladder(4, 256);
  EXPECT_EQ(measure_devices(parse_devices("cuda:1"), model).at(0).capacity, usable - 5_MiB);

  Server server{model, {}};
  server.prepare(stored_all(ladder_data(1, 256)));
  const auto expect_capacities_as_measured = [&] {
    for (const Fit fit = server.fit(); const Device& device : fit.plan.devices) {
      EXPECT_LE(*device.capacity, usable - 10_MiB);
      EXPECT_GE(*device.capacity, usable - 10_MiB - 64_KiB);
    }
  };
  expect_capacities_as_measured();
  server.set_devices(parse_devices("cuda:1,cuda:0"));
  expect_capacities_as_measured();
}

#endif

}  // namespace
}  // namespace troupe::pipeline
