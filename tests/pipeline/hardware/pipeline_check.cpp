// Serves and trains random models on the given devices, and compares the results with one host device's.

#include <cstdio>

#include "pipeline/scenarios/scenarios.h"
#include "pipeline/schedule/generators.h"
#include "rebalance/ladder.h"

int main(int count, char** arguments) try {
  using namespace troupe;
  using namespace troupe::pipeline;
  if (count != 2) refuse("usage: gpu_pipeline_check DEVICES");
  bool passed = true;
  const auto judge = [&](std::string_view what, double gap, double tolerance = 1e-4) {
    const bool close = gap < tolerance;
    fmt::print("{}  {}: differs from the host by {:.1e}\n", close ? "passed" : "FAILED", what, gap);
    std::fflush(stdout);
    passed &= close;
  };
  for (std::uint64_t seed = 0; const std::string_view kind : schedule_kinds()) {
    const SharedModel model = graph::random_model(++seed);
    const Tensors data = graph::random_batch(seed, 20);
    {
      Server server{model, {.devices = devices_named(arguments[1]), .micro_batches = 6}};
      judge(fmt::format("serving model {}", seed),
            difference(submit(server, data).get(), interpret(*model, data)));
    }
    TrainingConfig config = short_config(arguments[1]);
    config.choices.schedule = std::string{kind};
    config.choices.recomputation = all_recomputations[seed % 3];
    judge(fmt::format("training under {}", kind),
          difference(train(model, data, config), train(model, data, short_config("cpu"))));

    // Both sides round to 8 bits, each at its own places.
    TrainingConfig on_host = short_config("cpu");
    config.choices.precision = on_host.choices.precision = Precision::bf16;
    judge(fmt::format("training in bf16 under {}", kind),
          difference(train(model, data, config), train(model, data, on_host)), 1e-2);
  }

  // Its gradients fill several buckets.
  const SharedModel wide = ladder(4, 256);
  const Tensors data = ladder_data(20, 256);
  TrainingConfig config = short_config(arguments[1]);
  config.choices.replicas = static_cast<int>(config.choices.devices.size());
  judge("training on replicas",
        difference(train(wide, data, config), train(wide, data, short_config("cpu"))));
  return passed ? 0 : 1;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
