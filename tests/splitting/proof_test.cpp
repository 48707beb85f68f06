#include "splitting/layers.h"

namespace troupe::pipeline {
namespace {

constexpr double rounding = 1e-12;

const Layer& named(const std::vector<Layer>& layers, std::string_view name) {
  return *std::ranges::find(layers, name, &Layer::name);
}

TEST(Split, OfHarmlessLayersIsProvedDownToOneRow) {
  for (const Layer& layer : harmless_layers) {
    const SharedModel model = chain_of({layer});
    const Tensors inputs = chain_inputs(4);
    for (const int count : {2, 3, 4})
      EXPECT_LE(difference(served(model, inputs, count), interpret(*model, inputs)), rounding) << layer.name;
  }
}

TEST(Split, ThatIsNotProvedIsRefusedWithItsNode) {
  for (const Layer& layer : hazardous_layers) {
    SCOPED_TRACE(layer.name);
    const SharedModel model = chain_of({harmless_layers[0], layer});
    const Tensors inputs = chain_inputs(4);
    EXPECT_REFUSAL("node \"" + layer.name + " 1\"", served(model, inputs, 4));
    EXPECT_LE(difference(served(model, inputs, 0), interpret(*model, inputs)), rounding);
  }
}

TEST(Split, StopsShortOfTheSingleRowThatASqueezeLoses) {
  const SharedModel model = chain_of({named(hazardous_layers, "squeeze"), separable_losses[0]});
  const Tensors inputs = chain_inputs(8);
  EXPECT_LE(difference(train(model, inputs, one_step(8, 4)), whole_step(*model, inputs)), rounding);
  EXPECT_REFUSAL("node \"squeeze 0\" depends on the number of rows", train(model, inputs, one_step(8, 8)));
  const PlannedJob planned{model, inputs, one_step(8, 0)};
  EXPECT_THAT(planned.job.plan().step.rows, testing::Each(testing::Gt(1)));
}

TEST(Split, DoesNotGiveAMicroBatchsSizeAsTheBatchs) {
  const SharedModel model = chain_of({{"size", [](Scope in, Value x) { return scalar_like(x, in.rows); }}});
  EXPECT_REFUSAL("depends on the number of rows", served(model, chain_inputs(4), 2));
}

TEST(Split, ThatIsNotProvedAndDoesNotFitIsRefusedWithItsNode) {
  const Tensors inputs = chain_inputs(4096);
  const SharedModel harmless = chain_of({harmless_layers[0], separable_losses[1]});
  constexpr std::string_view small = "cpu@256KiB,cpu@256KiB";
  EXPECT_LE(difference(train(harmless, inputs, one_step(4096, 0, small)), whole_step(*harmless, inputs)),
            rounding);
  const SharedModel layers = chain_of({hazardous_layers[0], harmless_layers[0]});
  for (const std::string_view part : {"does not fit", "node \"batch size 0\""})
    EXPECT_REFUSAL(part, served(layers, inputs, 0, small));
  const SharedModel squared = chain_of({hazardous_layers[0], harmless_layers[0], separable_losses[1]});
  for (const std::string_view part : {"does not fit", "node \"batch size 0\""})
    EXPECT_REFUSAL(part, train(squared, inputs, one_step(4096, 0, small)));
}

TEST(Split, ByBatchStatisticsIsOnlyEverAskedFor) {
  Layer normalisation = named(hazardous_layers, "centring");
  normalisation.operator_type = "BatchNormalization";
  const SharedModel model = chain_of({normalisation, separable_losses[0]});
  const Tensors inputs = chain_inputs(64);
  EXPECT_LE(difference(train(model, inputs, one_step(64, 0)), whole_step(*model, inputs)), rounding);
  EXPECT_REFUSAL("takes statistics over the batch",
                 train(model, chain_inputs(4096), one_step(4096, 0, "cpu@256KiB")));

  double halves = 0;
  for (const int first : {0, 32}) {
    Tensors half = inputs;
    for (auto& [name, tensor] : half) tensor = tensor.rows(first, 32);
    halves += graph::numbers_of(interpret(*model, half).at("y"))[0];
  }
  EXPECT_NEAR(graph::numbers_of(train(model, inputs, one_step(64, 2)).at("losses"))[0], halves, 1e-10);

  // Asking excuses nothing else.
  const SharedModel worse = chain_of({normalisation, hazardous_layers[0], separable_losses[0]});
  EXPECT_REFUSAL("node \"batch size 1\"", train(worse, inputs, one_step(64, 2)));
}

/// Every split is refused or changes nothing, the planner's own is never refused, and neither is a harmless
/// one.
TEST(Split, OfRandomChainsNeverChangesTheAnswer) {
  int refused = 0;
  int proved_despite_hazard = 0;
  for (std::uint64_t seed = 0; seed < 120; ++seed) {
    std::mt19937_64 random{seed};
    bool is_harmless = true;
    const auto draw = [&](const std::vector<Layer>& usual, const std::vector<Layer>& hazardous) {
      const bool is_hazard = random() % 4 == 0;
      is_harmless &= !is_hazard;
      const std::vector<Layer>& layers = is_hazard ? hazardous : usual;
      return layers[random() % layers.size()];
    };
    std::vector<Layer> layers(1 + random() % 3);
    for (Layer& layer : layers) layer = draw(harmless_layers, hazardous_layers);
    const bool trains = seed % 2 == 0;
    if (trains) layers.push_back(draw(separable_losses, inseparable_losses));
    const SharedModel model = chain_of(layers);
    const auto rows = static_cast<std::int64_t>(3 + random() % 10);
    const Tensors inputs = chain_inputs(rows, seed);
    const Tensors expected = trains ? whole_step(*model, inputs) : interpret(*model, inputs);

    for (const int count : {0, 2, static_cast<int>(2 + random() % rows)}) {
      SCOPED_TRACE(fmt::format("seed {}, {} rows in {}", seed, rows, count));
      try {
        const Tensors actual =
            trains ? train(model, inputs, one_step(rows, count)) : served(model, inputs, count);
        EXPECT_LE(difference(actual, expected), 1e-10);
        proved_despite_hazard += count != 0 && !is_harmless;
      } catch (const Refusal& refusal) {
        EXPECT_TRUE(count != 0 && !is_harmless) << refusal.what();
        ++refused;
      }
    }
  }
  EXPECT_GT(refused, 50);
  EXPECT_GT(proved_despite_hazard, 0);
}

}  // namespace
}  // namespace troupe::pipeline
