// Whole jobs through the library: data files, evaluation, checkpoints, plans and profiles.

#include <numeric>

#include "api/support.h"

namespace troupe::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class Jobs : public testing::Test {
 protected:
  static Tensors examples(std::int64_t rows, std::uint64_t seed) {
    return {{"x", random_floats({rows, 8}, seed)}, {"labels", random_floats({rows, 4}, seed + 50)}};
  }

  /// The mean squared error, by hand, of what a Pipeline gives.
  static double error_of(const Model& model, const Tensors& data) {
    Pipeline pipeline{model, on_hosts(1, 1)};
    const std::vector<float> y = y_for(pipeline, data);
    const std::vector<float> labels = floats_of(data.at("labels"));
    const auto squared = [](double one, double other) { return (one - other) * (one - other); };
    return std::inner_product(y.begin(), y.end(), labels.begin(), 0.0, std::plus{}, squared) /
           static_cast<double>(y.size());
  }

  TrainingOptions resuming(std::int64_t every = 0) const {
    return {.learning_rate = 0.01,
            .checkpoints = {.folder = folder / "checkpoints", .every = every, .resume = true}};
  }

  TemporaryFolder folder;
  Model model{tiny_mlp().save(folder / "model.onnx")};
};

TEST_F(Jobs, FitOnFilesTakesTheStepsThatBatchesWould) {
  const Tensors data = examples(12, 1);
  save_tensors(folder / "data.npz", data);
  EXPECT_EQ(floats_of(load_tensors(folder / "data.npz").at("x")), floats_of(data.at("x")));

  Trainer stepped{model, on_hosts(1, 2)};
  std::vector<double> expected;
  for (const std::int64_t first : {0, 4, 8, 0, 4, 8})
    expected.push_back(
        stepped.step({{"x", data.at("x").rows(first, 4)}, {"labels", data.at("labels").rows(first, 4)}}));

  Trainer trainer{model, on_hosts(2, 2), {.batch_size = 4, .epochs = 2, .shuffle = false}};
  std::vector<double> evaluations;
  std::string plan;
  const FitResult result =
      trainer.fit({.files = {folder / "data.npz"}},
                  {.evaluation = Dataset{.tensors = data},
                   .save = folder / "trained.onnx",
                   .planned = [&](const PlanSummary& summary) { plan = summary.text; },
                   .evaluated = [&](const Evaluation& score) { evaluations.push_back(score.loss); }});
  EXPECT_TRUE(result.is_finished);
  EXPECT_EQ(result.losses, expected);
  EXPECT_THAT(plan, HasSubstr("Loss: mean squared error of \"y\""));
  ASSERT_EQ(evaluations.size(), 2);
  EXPECT_NEAR(evaluations.back(), error_of(Model{folder / "trained.onnx"}, data), 1e-6);
  EXPECT_REFUSAL("a trainer that has taken no step", trainer.fit({.tensors = data}));
}

TEST_F(Jobs, EvaluationOfAnySizeLeavesTrainingAsItWas) {
  Trainer undisturbed{model, on_hosts(1, 2)};
  Trainer trainer{model, on_hosts(2, 2)};
  for (std::uint64_t step = 0; const std::int64_t rows : {5, 37, 5, 1, 37}) {
    const Tensors data = examples(rows, 20 + step);
    EXPECT_NEAR(trainer.evaluate({.tensors = data}).loss, error_of(trainer.model(), data), 1e-6) << step;
    const Tensors batch = examples(6, step++);
    EXPECT_EQ(trainer.step(batch), undisturbed.step(batch));
  }
}

TEST_F(Jobs, DevicesThatAreSetStayWhenTheJobIsPlannedAnew) {
  Trainer trainer{model, on_hosts(1, 2), {.steps = 1}};
  trainer.prepare(examples(4, 1));
  trainer.set_devices(on_hosts(3).devices);
  std::size_t device_count = 0;
  trainer.fit({.tensors = examples(8, 1)},
              {.planned = [&](const PlanSummary& plan) { device_count = plan.devices.size(); }});
  EXPECT_EQ(device_count, 3);
}

TEST_F(Jobs, RunTakesAnOutputThatIsNamedTwiceOnce) {
  const RunResult result =
      Pipeline::run(model, {.tensors = examples(2, 1)}, folder / "y.npy", {.outputs = {"y", "y"}});
  EXPECT_EQ(result.outputs.size(), 1);
}

TEST_F(Jobs, StepsResumeWithTheOptimizersStateOnOtherDevices) {
  const auto losses_until = [&](Trainer trainer, std::int64_t end) {
    std::vector<double> losses;
    trainer.run(
        [&](std::int64_t step) { return step < end ? std::optional{examples(4, step)} : std::nullopt; },
        [&](std::int64_t /*step*/, double loss) { losses.push_back(loss); });
    return losses;
  };
  const std::vector<double> unbroken =
      losses_until(Trainer{model, on_hosts(1, 2), {.learning_rate = 0.01}}, 9);
  std::vector<double> losses = losses_until(Trainer{model, on_hosts(2, 2), resuming(2)}, 5);
  {
    Trainer trainer{model, on_hosts(1), resuming()};
    EXPECT_EQ(trainer.steps_done(), 5);
    EXPECT_REFUSAL("call `prepare` first", trainer.model());
    losses.push_back(trainer.step(examples(4, 5)));
  }
  for (const double loss : losses_until(Trainer{model, on_hosts(3), resuming()}, 9)) losses.push_back(loss);
  EXPECT_EQ(losses, unbroken);
}

TEST_F(Jobs, RecallingGivesTheSettingsOfTheCheckpoint) {
  TrainingOptions first = resuming();
  first.optimizer = TrainingOptions::Optimizer::sgd;
  first.momentum = 0.5;
  first.freeze = {"fc0"};
  Trainer{model, on_hosts(1), first}.step(examples(4, 0));

  OnnxOptions onnx;
  PipelineOptions options = on_hosts(1);
  TrainingOptions training{.checkpoints = first.checkpoints};
  EXPECT_REFUSAL("as its --optimizer", Trainer(model, options, training).step(examples(4, 1)));
  recall_settings(onnx, options, training);
  EXPECT_EQ(training.learning_rate, 0.01);
  EXPECT_EQ(training.momentum, 0.5);
  EXPECT_THAT(training.freeze, ElementsAre("fc0"));
  Trainer trainer{model, options, training};
  trainer.step(examples(4, 1));
  trainer.close();
  EXPECT_EQ(trainer.steps_done(), 2);
  EXPECT_REFUSAL("the trainer is closed", trainer.step(examples(4, 2)));
}

TEST_F(Jobs, NoFileThatATrainerWritesReplacesItsData) {
  save_tensors(folder / "data.npz", examples(4, 1));
  const std::string before = contents_of(folder / "data.npz");
  PipelineOptions options = on_hosts(1);
  options.observation.report = folder / "data.npz";
  {
    Trainer trainer{model, options};
    trainer.step(examples(4, 1));
    EXPECT_REFUSAL("would replace the job's own data", trainer.evaluate({.files = {folder / "data.npz"}}));
  }
  EXPECT_TRUE(contents_of(folder / "data.npz") == before);
}

TEST_F(Jobs, APlanMadeOfShapesAndAProfileIsTheOneThatRuns) {
  const Tensors data = examples(6, 1);
  PipelineOptions options = on_hosts(2, 3);
  options.planning.save_profile = folder / "profile.json";
  EXPECT_THAT(make_profile(model, {.tensors = data}, options), HasSubstr("fc1"));

  options.planning = {.profile = folder / "profile.json", .save_plan = folder / "plan.json"};
  options.cuts = {"fc3"};
  const PlanSummary plan = make_plan(model, {.shapes = {{"x", {6, 8}}}}, options);
  EXPECT_THAT(plan.first_nodes, ElementsAre("fc0", "fc3"));
  EXPECT_EQ(plan.micro_batches, 3);

  const PipelineOptions following{.planning = {.plan = folder / "plan.json"}};
  Pipeline pipeline{model, following};
  const std::vector<float> served = y_for(pipeline, data);
  EXPECT_EQ(pipeline.statistics().back().first_node, "fc3");
  const RunResult result = Pipeline::run(model, {.tensors = data}, folder / "y.npz", following);
  EXPECT_THAT(result.outputs, ElementsAre(std::pair{"y", TensorType{ElementType::float32, {6, 4}}}));
  EXPECT_EQ(floats_of(load_tensors(folder / "y.npz").at("y")), served);
}

TEST_F(Jobs, WhatDoesNotFitSaysByHowMuch) {
  const Dataset shapes{.shapes = {{"x", {6, 8}}}};
  const Bytes needed = make_plan(model, shapes, on_hosts(1), {}).devices.at(0).needed;
  const PipelineOptions small{.devices = parse_devices("cpu@2KiB")};
  const auto expect_numbers = [&](const std::function<void()>& action) {
    try {
      action();
      ADD_FAILURE() << "it fits";
    } catch (const DoesNotFit& refusal) {
      ASSERT_EQ(refusal.devices().size(), 1);
      EXPECT_EQ(refusal.devices()[0].offered, 2_KiB);
      EXPECT_THAT(refusal.devices()[0].needed, testing::AllOf(testing::Gt(2_KiB), testing::Le(needed)));
    }
  };
  expect_numbers([&] { make_plan(model, shapes, small, {}); });
  expect_numbers([&] { Trainer{model, small}.step(examples(6, 1)); });
  expect_numbers([&] { Pipeline{model, small}.submit(examples(6, 1)).get(); });
}

TEST_F(Jobs, APipelineFollowsItsFileOfDevices) {
  Pipeline pipeline{model, {.devices_file = folder.write("devices", "cpu"), .threads = 1}};
  const std::vector<float> before = y_for(pipeline, examples(4, 1));
  folder.write("devices", "cpu,cpu");
  while (pipeline.statistics().size() != 2) EXPECT_EQ(y_for(pipeline, examples(4, 1)), before);
}

TEST_F(Jobs, InspectingListsWhatTheFileHolds) {
  const OnnxSummary summary = inspect_onnx(folder / "model.onnx");
  EXPECT_EQ(summary.inputs.at(0).type, "float32[batch, 8]");
  EXPECT_EQ(summary.operators.at("Tanh"), 3);
  EXPECT_EQ(summary.parameters.size(), 8);
}

}  // namespace
}  // namespace troupe::test
