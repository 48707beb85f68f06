// What an ONNX stage trains, what a Trainer gives back, and inputs that have defaults.

#include "api/support.h"

namespace troupe::test {
namespace {

Tensor one_number(float value) { return Tensor::of<float>({1}, {value}); }

/// y = x / temperature, which is 2 by default.
OnnxFile tempered() {
  OnnxFile file;
  file.initializer(file.input("temperature", ElementType::float32, {1}), one_number(2));
  file.output("y", file.node("Div", {file.input("x", ElementType::float32, {"n", 1}), "temperature"}));
  return file;
}

TEST(OnnxStage, UsesAnInputWithADefaultInTheRequestsThatBringIt) {
  const TemporaryFolder folder;
  const auto path = tempered().save(folder / "model.onnx");
  Tensors given = column({4, 8});
  given["temperature"] = one_number(4);
  const auto check = [&](Pipeline pipeline) {
    for (int time = 0; time < 2; ++time) {
      EXPECT_THAT(y_for(pipeline, given), testing::ElementsAre(1, 2));
      EXPECT_THAT(y_for(pipeline, column({4, 8})), testing::ElementsAre(2, 4));
    }
  };
  check(Pipeline{path, on_hosts(1)});
  check(Pipeline{Model{path}, on_hosts(2)});
  check(Pipeline{Model{}.add({"named", {"x"}, {"y"}}, path), on_hosts(1)});

  Model wired = model_of_width(1);
  wired.add({"warm", {"x"}, {"warmth"}}, [](const Expression& x) { return mean(x, {0, 1}); });
  wired.add({"list", {"warmth"}, {"listed"}}, [](const Expression& x) { return reshape(x, {1}); });
  Pipeline pipeline{wired.add({"file", {"x", "listed"}, {"y"}}, path), on_hosts(1, 1)};
  EXPECT_THAT(y_for(pipeline, column({2, 6})), testing::ElementsAre(0.5, 1.5));
}

TEST(OnnxStage, WithAnOpenTieIsServedButTrainedOnlyOnceThatIsSettled) {
  OnnxFile file;
  const auto layer = [&](const std::string& x, const std::string& weight, const std::string& module) {
    return file.node("MatMul", {x, file.initializer(weight, Tensor::of<float>({1, 2}, {1, 2}))}, {},
                     module + "/MatMul");
  };
  const auto x = file.input("x", ElementType::float32, {"n", 1});
  const auto first = layer(x, "onnx::MatMul_1", "/a");
  file.output("y", file.node("Add", {first, layer(x, "onnx::MatMul_2", "/b")}));
  const TemporaryFolder folder;
  const auto path = file.save(folder / "model.onnx");
  Pipeline pipeline{Model{path}, on_hosts(1)};
  EXPECT_THAT(y_for(pipeline, column({1})), testing::ElementsAre(2, 4));

  // Each use has the gradient [2, 4], and a tied weight gets both.
  const auto after_a_step = [&](const OnnxOptions& options) {
    Trainer trainer{Model{path, options},
                    on_hosts(1),
                    {.optimizer = TrainingOptions::Optimizer::sgd, .learning_rate = 0.125}};
    trainer.step({{"x", column({1}).at("x")}, {"labels", Tensor::of<float>({1, 2}, {0, 0})}});
    return floats_of(trainer.model().weight("onnx::MatMul_1"));
  };
  EXPECT_REFUSAL("one weight or two", after_a_step({}));
  EXPECT_THAT(after_a_step({.tie = {"b"}}), testing::ElementsAre(0.5, 1));
  EXPECT_THAT(after_a_step({.untie = {"b"}}), testing::ElementsAre(0.75, 1.5));
}

TEST(OnnxStage, ComesBackFromATrainerWithoutDropout) {
  OnnxFile file;
  const auto dropped = file.node("Dropout", {file.input("x", ElementType::float32, {"n", 1}),
                                             file.number(0.5), file.constant(Tensor::of<bool>({}, {true}))});
  file.output("y", file.node("MatMul", {dropped, file.initializer("w", Tensor::of<float>({1, 1}, {3}))}));
  const TemporaryFolder folder;
  const Model model{file.save(folder / "model.onnx")};
  Tensors batch = column(std::vector<float>(64, 1));
  batch["labels"] = column(std::vector<float>(64, 5)).at("x");
  Trainer trainer{model, on_hosts(1), {}};
  trainer.step(batch);
  trainer.save(folder / "streamed.onnx");
  trainer.model().save(folder / "copied.onnx");
  const float weight = floats_of(trainer.model().weight("w")).front();
  for (const Model& trained :
       {trainer.model(), Model{folder / "streamed.onnx"}, Model{folder / "copied.onnx"}}) {
    Pipeline pipeline{trained, on_hosts(1)};
    EXPECT_THAT(y_for(pipeline, batch), testing::Each(weight));
  }

  model.save(folder / "untrained.onnx");
  Pipeline untrained{folder / "untrained.onnx", on_hosts(1)};
  EXPECT_THAT(y_for(untrained, batch), testing::Contains(0));
}

}  // namespace
}  // namespace troupe::test
