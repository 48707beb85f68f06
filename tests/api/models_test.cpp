// Expressions, ONNX stages, and the wiring between them.

#include <cmath>

#include "api/support.h"

namespace troupe::test {
namespace {

using testing::ElementsAre;
using Expressions = std::vector<Expression>;

Expression unchanged(const Expression& x) { return x; }

Model all_layers() {
  Model model;
  model.input("ids", ElementType::int64, {any_size, any_size});
  model.add({"text", {"ids"}, {"hidden"}}, [](const Expression& ids) {
    const Expression x = embedding("words", ids, 7, 8) + embedding("places", positions(ids, 1), 4, 8);
    return x + attention("causal", layer_norm("norm", x, 8), {8, 2, true}) + attention("full", x, {8, 4});
  });
  return model.add({"head", {"hidden"}, {"y"}}, [](const Expression& x) {
    const Expression image = reshape(gelu(rms_norm("rms", x, 8)), {0, 1, -1, 8});
    return linear("head", mean(convolution("conv", image, {1, 5, {3, 3}, 2, 1}), {2, 3}), 5, 3);
  });
}

const Tensors& layers_batch() {
  static const Tensors batch{{"ids", Tensor::of<std::int64_t>({2, 4}, {1, 6, 0, 3, 2, 2, 5, 4})},
                             {"labels", Tensor::of<std::int64_t>({2}, {2, 0})}};
  return batch;
}

// The expected values are those of PyTorch's own layers, given the same first weights.
TEST(Layers, ComputeAndLearnAsPyTorchsDo) {
  const std::vector<float> logits{-0.0173966, 0.0976930, -0.0888471, 0.0788846, 0.1455828, -0.1785156};
  const std::vector<float> losses{1.1160499, 0.9221020, 0.6485909, 0.3517953};
  const TemporaryFolder folder;
  all_layers().save(folder / "layers.onnx");
  for (const Model& model : {all_layers(), Model{folder / "layers.onnx"}}) {
    Pipeline pipeline{model, on_hosts(2)};
    EXPECT_THAT(y_for(pipeline, layers_batch()), is_close_to(logits));

    Trainer trainer{model,
                    on_hosts(2),
                    {.optimizer = TrainingOptions::Optimizer::sgd, .learning_rate = 0.5, .momentum = 0.9}};
    for (const float loss : losses) EXPECT_NEAR(trainer.step(layers_batch()), loss, 2e-5);

    trainer.save(folder / "streamed.onnx");
    trainer.model().save(folder / "copied.onnx");
    EXPECT_EQ(contents_of(folder / "streamed.onnx"), contents_of(folder / "copied.onnx"));
    Pipeline trained{trainer.model(), on_hosts(1)};
    Pipeline reloaded{folder / "streamed.onnx", on_hosts(1)};
    EXPECT_THAT(y_for(reloaded, layers_batch()), is_close_to(y_for(trained, layers_batch())));
    EXPECT_THAT(y_for(trained, layers_batch()), testing::Not(is_close_to(logits)));
  }
}

TEST(Layers, DropOutOnlyInTrainingAndDifferentlyInEachStage) {
  const auto drop = [](const Expression& x) { return dropout(x * nn::parameter("w", {1}, {1, 1}), 0.5); };
  Model model = model_of_width(1);
  model.add({"a", {"x"}, {"a"}}, drop).add({"b", {"x"}, {"b"}}, drop);
  model.add({"apart", {"a", "b"}, {"y"}},
            [](const Expression& a, const Expression& b) { return abs(a - b); });
  Pipeline pipeline{model, on_hosts(1)};
  const Tensors ones = column(std::vector<float>(4000, 1));
  EXPECT_THAT(y_for(pipeline, ones), testing::Each(0));
  EXPECT_NEAR((Trainer{model, on_hosts(1), {.loss = TrainingOptions::Loss::output}}.step(ones)), 1, 0.06);
}

TEST(Wiring, JoinsAllKindsOfStageInAnyOrder) {
  const TemporaryFolder folder;
  const auto mlp = tiny_mlp({4, 8, 4}).save(folder / "mlp.onnx");
  const Tensor x = random_floats({6, 4}, 1);
  Pipeline alone{mlp, on_hosts(1)};
  const Tensor once = alone.submit({{"x", x}}).get().at("y");
  std::vector<float> expected = y_for(alone, {{"x", once}});
  for (std::size_t index = 0; float& number : expected) number -= std::tanh(once.values<float>()[index++]);

  Model model;
  model.add({"join", {"twice", "squashed"}, {"y"}},
            [](const Expression& a, const Expression& b) { return a - b; });
  model.add({"second", {"copy"}, {"twice"}}, mlp);
  model.add({"squash", {"once"}, {"squashed"}}, [](const Expression& h) { return tanh(h); });
  model.add({"copy", {"once"}, {"copy"}}, make_stage(copy_input, {.independent_rows = true}));
  model.add({"first", {}, {"once"}}, mlp);
  for (const int devices : {1, 3}) {
    Pipeline pipeline{model, on_hosts(devices, 4)};
    EXPECT_THAT(y_for(pipeline, {{"x", x}}), is_close_to(expected));
  }
  PipelineOptions inner = on_hosts(2);
  inner.outputs = {"copy"};
  EXPECT_THAT(floats_of(Pipeline{model, inner}.submit({{"x", x}}).get().at("copy")),
              is_close_to(floats_of(once)));
}

TEST(Wiring, IsRefusedByStageName) {
  const TemporaryFolder folder;
  const auto mlp = tiny_mlp({4, 8, 3}).save(folder / "mlp.onnx");
  const auto build = [](const Model& model) { const Pipeline pipeline{model, on_hosts(2)}; };
  const auto start = [] { return model_of_width(4).add({"a", {"x"}, {"h"}}, unchanged); };
  const auto as_integers = [](const Expression& x) { return cast(x, ElementType::int32); };

  EXPECT_REFUSAL("no stages", build(Model{}));
  EXPECT_REFUSAL("stage \"b\" reads \"g\"", build(start().add({"b", {"g"}, {"y"}}, unchanged)));
  EXPECT_REFUSAL("both stage \"a\" and stage \"b\" give \"h\"",
                 build(start().add({"b", {"x"}, {"h"}}, unchanged)));
  EXPECT_REFUSAL("cycle, through \"b\"",
                 build(start().add({"b", {"q"}, {"p"}}, unchanged).add({"c", {"p"}, {"q"}}, unchanged)));
  EXPECT_REFUSAL("has a stage \"a\" already", start().add({"a", {"h"}, {"y"}}, unchanged));
  EXPECT_REFUSAL("stage \"b\" is wired to 2 inputs", start().add({"b", {"h", "x"}, {"y"}}, unchanged));
  EXPECT_REFUSAL("stage \"b\": it is wired to 2 outputs", start().add({"b", {"h"}, {"y", "z"}}, unchanged));
  EXPECT_REFUSAL("stage \"b\": it is wired to 2 inputs", start().add({"b", {"h", "x"}}, mlp));
  EXPECT_REFUSAL("stage \"b\": it is wired to 2 outputs",
                 build(start().add({"b", {"h"}, {"y", "z"}}, make_stage(copy_input))));
  EXPECT_REFUSAL(
      "stage \"b\": the operator \"Nope\"",
      start().add({"b", {"h"}, {"y"}}, [](const Expression& x) { return op("Nope", Expressions{x}); }));
  EXPECT_REFUSAL(
      "stage \"b\": node \"b/MatMul\"",
      build(start().add({"b", {"h"}, {"y"}}, [](const Expression& x) { return linear("fc", x, 5, 2); })));
  EXPECT_REFUSAL("stage \"c\": its input \"x\" must be float32",
                 build(start().add({"b", {"h"}, {"g"}}, as_integers).add({"c", {"g"}}, mlp)));
  EXPECT_REFUSAL("stage \"c\": ", build(start().add({"b", {"h"}, {"g"}}, mlp).add({"c", {"g"}}, mlp)));
  EXPECT_REFUSAL("stage \"b\" has the weight \"fc.weight\"",
                 build(start().add({"b", {"h"}, {"y"}}, [](const Expression& x) {
                   return linear("fc", linear("fc", x, 4, 2), 2, 2);
                 })));
  EXPECT_REFUSAL("stage \"b\" is pinned to device 2", build(start().add({"b", {"h"}, {"y"}, 2}, unchanged)));
  EXPECT_REFUSAL(
      "stage \"c\" is pinned to device 0",
      build(start().add({"b", {"h"}, {"g"}, 1}, unchanged).add({"c", {"g"}, {"y"}, 0}, unchanged)));
  EXPECT_REFUSAL("stage \"b\" is C++ code",
                 start().add({"b", {"h"}, {"y"}}, make_stage(copy_input)).save(folder / "no.onnx"));
  EXPECT_REFUSAL("no stage \"z\"", start().save(folder / "no.onnx", {"z"}));
}

/// "a" is far heavier than "b", so that the planner would cut it, and fusion would merge the two.
Model pinned_pair(int first, int second) {
  Model model = model_of_width(64);
  model.add({"a", {"x"}, {"h"}, first}, [](Expression x) {
    for (const char* name : {"w0", "w1", "w2", "w3"})
      x = matmul(x, nn::parameter(name, {64, 64}, {-0.1, 0.1}));
    return x;
  });
  return model.add({"b", {"h"}, {"y"}, second},
                   [](const Expression& h) { return h + nn::parameter("bias", {64}, {}); });
}

TEST(Wiring, KeepsPinnedStagesOnTheirDevices) {
  const auto weights_by_device = [](const std::vector<StageStatistics>& stages) {
    std::vector<std::size_t> bytes(3);
    for (const StageStatistics& stage : stages) bytes[stage.device] += stage.state.count();
    return bytes;
  };
  const Tensor x = random_floats({32, 64}, 1);
  for (const auto& [first, second] : {std::pair{0, 1}, {0, 2}, {1, 2}, {2, 2}, {0, 0}}) {
    std::vector<std::size_t> expected(3);
    expected[first] += sizeof(float) * 4 * 64 * 64;
    expected[second] += sizeof(float) * 64;
    Pipeline pipeline{pinned_pair(first, second), on_hosts(3)};
    pipeline.prepare({{"x", x}});
    EXPECT_EQ(weights_by_device(pipeline.statistics()), expected);

    for (std::size_t& bytes : expected) bytes *= 4;  // With a gradient and two moments.
    for (const char* schedule : {"1f1b", "zb-v"}) {
      Trainer trainer{pinned_pair(first, second), on_hosts(3), {.schedule = schedule}};
      trainer.step({{"x", x}, {"labels", x}});
      EXPECT_EQ(weights_by_device(trainer.statistics()), expected) << schedule;
    }
  }
}

/// y = w * x, with w = 1.
Model one_weight() {
  return model_of_width(1).add({"scale", {"x"}, {"y"}}, [](const Expression& x) {
    return x * nn::parameter("w", Tensor::of<float>({}, {1}));
  });
}

TEST(Training, FollowsTheUsersSourceAndRates) {
  Trainer trainer{one_weight(),
                  on_hosts(2),
                  {.loss = TrainingOptions::Loss::output,
                   .optimizer = TrainingOptions::Optimizer::sgd,
                   .learning_rate = 0.25,
                   .learning_rate_factor = [](std::int64_t step) { return static_cast<double>(step + 1); }}};
  EXPECT_REFUSAL("no plan", trainer.plan());
  const Tensors reused = column({0, 0});
  std::vector<double> losses;
  trainer.run(
      [&](std::int64_t step) {
        std::ranges::fill(reused.at("x").values<float>(), step + 1);
        return step < 3 ? std::optional{reused} : std::nullopt;
      },
      [&](std::int64_t step, double loss) {
        EXPECT_EQ(step, std::ssize(losses));
        losses.push_back(loss);
      });
  // w goes from 1 by -0.25 * 1, -0.5 * 2 and -0.75 * 3.
  EXPECT_THAT(losses, ElementsAre(1, 1.5, -0.75));
  EXPECT_THAT(floats_of(trainer.model().weight("w")), ElementsAre(-2.5));
  EXPECT_THAT(floats_of(one_weight().weight("w")), ElementsAre(1));

  EXPECT_REFUSAL("\"x\"", trainer.step({{"x", Tensor::of<float>({1, 2}, {1, 1})}}));
  trainer.set_devices(on_hosts(3).devices);
  EXPECT_EQ(trainer.step(column({2, 2})), -5);
  EXPECT_EQ(trainer.statistics().back().device, 2);
  EXPECT_THAT(trainer.report(), testing::HasSubstr("-0.75"));
  EXPECT_ERROR("diverged", trainer.step(column({INFINITY, 1})));
  EXPECT_ERROR("diverged", trainer.model());
}

TEST(Training, RefusesOptionsThatMakeNoSense) {
  const auto step = [](const TrainingOptions& options) {
    Trainer{one_weight(), on_hosts(2), options}.step(
        {{"x", column({1, 2}).at("x")}, {"labels", column({1, 2}).at("x")}});
  };
  EXPECT_REFUSAL("momentum is SGD's", step({.momentum = 0.9}));
  EXPECT_REFUSAL("learning rate of step 0", step({.learning_rate = NAN}));
  EXPECT_REFUSAL("no output \"z\"", step({.output = "z"}));
  EXPECT_REFUSAL("nothing is left to train", step({.freeze = {"scale"}}));
  EXPECT_REFUSAL("custom", step({.schedule_csv = "0B0,0F0\n1F0,1B0\n"}));
}

}  // namespace
}  // namespace troupe::test
