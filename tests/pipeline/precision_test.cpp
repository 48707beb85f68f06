#include "pipeline/layouts.h"

namespace troupe::pipeline {
namespace {

TEST(Precision, Bf16StaysNearFloat32AndNoLayoutChangesABit) {
  for (std::uint64_t seed = 0; seed < seed_count(12); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random{seed};
    const SharedModel model = graph::random_model(seed);
    const Tensors data = graph::random_batch(seed, 25);
    TrainingConfig config = short_config("cpu");
    const Tensors exact = train(model, data, config);
    config.choices.precision = Precision::bf16;
    const Tensors alone = train(model, data, config);
    EXPECT_GT(difference(alone, exact), 0);
    EXPECT_LT(difference(alone, exact), 0.03);

    config.choices.devices = devices_named("cpu,cpu,cpu");
    config.choices.schedule = std::string{schedule_kinds()[seed % schedule_kinds().size()]};
    config.choices.recomputation = all_recomputations[seed % 3];
    config.choices.cuts = random_cuts(*model, 2, random);
    const auto rebalance = [&](StepRunner& trainer, std::int64_t step) {
      if (step == 0 && seed % 3 == 0) trainer.set_devices(devices_named("cpu,cpu,cpu,cpu"));
    };
    EXPECT_EQ(difference(train(model, data, config, actors::threads(), rebalance), alone), 0);
  }
}

}  // namespace
}  // namespace troupe::pipeline
