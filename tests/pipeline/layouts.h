#pragma once

#include <gtest/gtest.h>

#include <thread>

#include "pipeline/scenarios/scenarios.h"
#include "pipeline/schedule/generators.h"
#include "support/simulation.h"

// The properties that hold on any devices. Each draws its model, cuts and order of messages from a seed.
namespace troupe::pipeline {

/// The sanitizers slow everything tenfold, so they get the first of a property's seeds.
constexpr std::uint64_t seed_count(std::uint64_t in_full) {
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
  return std::max<std::uint64_t>(in_full / 4, 5);
#else
  return in_full;
#endif
}

/// Delivers the actors' messages in a seeded order.
class ShuffledRuntime {
 public:
  explicit ShuffledRuntime(std::uint64_t seed) : simulation_(seed) {}

  actors::Runtime& get() { return simulation_; }

 private:
  actors::Simulation simulation_;
  std::jthread driver_{[this](const std::stop_token& stop) { simulation_.run(stop); }};
};

/// Requests of several sizes, all in flight at once, give one device's outputs to within `tolerance`.
inline void expect_serving_agrees(std::uint64_t seed, std::string_view list, actors::Runtime& runtime,
                                  double tolerance) {
  SCOPED_TRACE(fmt::format("seed {} on {}", seed, list));
  std::mt19937_64 random{seed};
  const SharedModel model = graph::random_model(seed);
  PipelineOptions options{.devices = devices_named(list),
                          .micro_batches = 1 + static_cast<int>(random() % 6)};
  options.cuts = random_cuts(*model, static_cast<int>(random() % options.devices.size()), random);
  Server alone{model, {.devices = devices_named("cpu"), .micro_batches = options.micro_batches}};
  Server server{model, options, runtime};

  std::vector<std::pair<Tensors, std::future<Tensors>>> requests;
  for (const int rows : {7, 1, 12, 7, 1, 12, 12, 7}) {
    const Tensors inputs = graph::random_batch(random(), rows);
    requests.emplace_back(inputs, submit(server, inputs));
  }
  for (auto& [inputs, future] : requests) {
    const Tensors outputs = future.get();
    EXPECT_LE(difference(outputs, submit(alone, inputs).get()), tolerance);
    EXPECT_LE(difference(outputs, interpret(*model, inputs)), 1e-4);
  }
}

/// Any schedule, cuts and recomputation give one device's losses and weights to within `tolerance`.
inline void expect_training_agrees(std::uint64_t seed, std::string_view list, actors::Runtime& runtime,
                                   double tolerance) {
  std::mt19937_64 random{seed};
  const SharedModel model = graph::random_model(seed);
  const Tensors data = graph::random_batch(seed, 25);
  TrainingConfig alone = short_config("cpu");
  alone.choices.micro_batches = 1 + static_cast<int>(random() % 7);
  if (random() % 2 == 0) {
    alone.choices.optimizer = {.has_momentum = true};
    alone.training.momentum = 0.9;
  }

  TrainingConfig config = alone;
  const std::string_view kind = schedule_kinds()[seed % schedule_kinds().size()];
  SCOPED_TRACE(fmt::format("seed {} under {} on {}", seed, kind, list));
  config.choices.devices = devices_named(list);
  config.choices.schedule = std::string{kind};
  config.choices.recomputation = all_recomputations[random() % 3];
  config.choices.cuts =
      random_cuts(*model, static_cast<int>(random() % config.choices.devices.size()), random);
  EXPECT_LE(difference(train(model, data, config, runtime), train(model, data, alone)), tolerance);
}

}  // namespace troupe::pipeline
