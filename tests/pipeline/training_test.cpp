#include "graph/differentiate.h"
#include "graph/interpreter.h"
#include "pipeline/layouts.h"
#include "pipeline/schedule/csv.h"
#include "support/throws.h"

namespace troupe::pipeline {
namespace {

TEST(Training, LayoutsAgreeBitForBit) {
  constexpr std::array lists{"cpu,cpu", "cpu,cpu,cpu,cpu", "cpu,cpu,cpu"};
  for (std::uint64_t seed = 0; seed < seed_count(40); ++seed) {
    ShuffledRuntime shuffled{seed};
    expect_training_agrees(seed, lists[seed % 3], seed % 4 == 0 ? actors::threads() : shuffled.get(), 0);
  }
}

TEST(Training, MicroBatchesAddUpToTheWholeBatch) {
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    const SharedModel model = graph::random_model(seed, {.element = ElementType::float64});
    Tensors data = graph::random_batch(seed, 10, ElementType::float64);
    TrainingConfig config = short_config("cpu,cpu");
    config.choices.optimizer = {};
    config.training.learning_rate = 1;
    config.training.steps = 1;
    const Tensors trained = train(model, data, config);

    const Tensor labels = data[std::string{graph::labels_input}] = data.at("labels");
    data.emplace(graph::loss_scale_input, Tensor::of<double>({}, {graph::mean_scale({}, labels)}));
    data.emplace(graph::random_key_input, random_key(0, 0, 0));
    const graph::Graph graph =
        graph::differentiate(graph::add_loss(model->lower_rows(10), {}, labels.type(),
                                             static_cast<graph::Origin>(model->nodes.size()) - 1),
                             std::vector(model->parameters.size(), true));
    const graph::Interpreter whole{graph, data, model->weights()};
    Tensors expected{{"losses", Tensor::of({1}, graph::numbers_of(whole.value(graph.outputs[0].node)))}};
    for (graph::ParameterIndex index = 0; index < std::ssize(model->parameters); ++index) {
      if (!trained.contains(model->parameters[index].name)) continue;
      std::vector<double> weight = graph::numbers_of(model->weights()[index]);
      std::ranges::transform(weight, graph::numbers_of(*whole.gradient(index)), weight.begin(), std::minus{});
      expected[model->parameters[index].name] = Tensor::of(model->parameters[index].type.shape, weight);
    }
    EXPECT_LE(difference(trained, expected), 1e-12) << "seed " << seed;
  }
}

TEST(Training, RunsAScheduleThatMixesWholeAndSplitBackwardPasses) {
  const SharedModel model = graph::random_model(7);
  const Tensors data = graph::random_batch(7, 10);
  TrainingConfig config = short_config("cpu");
  config.choices.micro_batches = 2;
  const Tensors expected = train(model, data, config);
  config.choices.devices = devices_named("cpu,cpu");
  config.choices.schedule = parse_schedule_csv("0F0,0F1,0B0,0I1,0W1\n1F0,1I0,1F1,1W0,1B1\n", "mixed");
  EXPECT_EQ(difference(train(model, data, config), expected), 0);
  config.choices.devices = devices_named("cpu");
  EXPECT_REFUSAL("has 2 ranks", train(model, data, config));
}

TEST(Training, SumsAWeightThatIsLargerThanAMessageAcrossStages) {
  using Scope = graph::FormulaModel::Scope;
  std::mt19937_64 random{1};
  const auto model = std::make_shared<graph::FormulaModel>();
  model->add_input("tokens", {ElementType::int64, {2}});
  model->add_parameter("table", graph::random_tensor({ElementType::float32, {70'000, 16}}, random));
  model->add_node("embed", [](const Scope& in) { return gather(in["table"], in["tokens"], 0); });
  model->add_node("head",
                  [](const Scope& in) { return matmul(tanh(in["embed"]), transpose(in["table"], {1, 0})); });
  model->outputs = {"head"};
  const TensorType ids{ElementType::int64, {2, 2}};
  const Tensors data{{"tokens", graph::random_tensor(ids, random, 60'000, 70'000)},
                     {"labels", graph::random_tensor(ids, random, 0, 70'000)}};
  TrainingConfig config = short_config("cpu");
  config.training.batch_size = 2;
  config.training.steps = 2;
  const Tensors expected = train(model, data, config);
  config.choices.devices = devices_named("cpu,cpu");
  config.choices.cuts = {"head"};
  EXPECT_EQ(difference(train(model, data, config), expected), 0);
}

TEST(Training, RecomputesToFitAndOtherwiseSaysWhatIsMissing) {
  const SharedModel model = graph::random_model(9, {.layers = 16});
  const Tensors data = graph::random_batch(9, 64);
  TrainingConfig config = short_config("cpu");
  config.choices.schedule = "gpipe";
  config.training.batch_size = 64;
  config.choices.micro_batches = 8;
  const Tensors expected = train(model, data, config);
  const Bytes keeping = PlannedJob{model, data, config}.job.plan().fit.memory[0].total();

  config.choices.devices[0].capacity = keeping - Bytes{1};
  EXPECT_REFUSAL(fmt::format("needs {} bytes", keeping.count()), train(model, data, config));
  config.choices.recomputation.reset();
  EXPECT_EQ(difference(train(model, data, config), expected), 0);
}

}  // namespace
}  // namespace troupe::pipeline
