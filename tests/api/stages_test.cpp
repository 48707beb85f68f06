// The user's own code as a stage.

#include <thread>

#include "api/support.h"

namespace troupe::test {
namespace {

using testing::ElementsAre;

/// Gives the running total of all that it has seen, which it keeps on its device.
class Accumulator final : public Stage {
 public:
  StageTraits traits() const override { return {.state = 1_MiB, .movable = movable}; }
  Signature signature(const std::vector<TensorType>& inputs) const override { return {inputs, 2_MiB}; }
  void set_up(const Device& device) override { events.push_back("set up on " + to_string(device)); }
  void tear_down() noexcept override { events.emplace_back("torn down"); }

  void run(StageCall& call) override {
    EXPECT_EQ(call.workspace.size(), (2_MiB).count());
    std::ranges::fill(call.workspace, std::byte{0xff});
    float& total = *reinterpret_cast<float*>(call.state.last(sizeof(float)).data());
    std::ranges::transform(call.inputs[0].values<float>(), call.outputs[0].values<float>().begin(),
                           [&](float x) { return total += x; });
    events.emplace_back("run");
  }

  bool movable = false;
  std::vector<std::string> events;
};

TEST(CustomStage, KeepsStateInMemoryThatThePlannerCounts) {
  const auto stage = std::make_shared<Accumulator>();
  const Model model = model_of_width(1).add({"total", {"x"}, {"y"}}, stage);
  EXPECT_REFUSAL("does not fit",
                 Pipeline{model, {.devices = parse_devices("cpu@3MiB")}}.prepare(column({1})));
  {
    Pipeline pipeline{model, {.devices = parse_devices("cpu@3.1MiB")}};
    EXPECT_THAT(y_for(pipeline, column({1, 2})), ElementsAre(1, 3));
    EXPECT_THAT(y_for(pipeline, column({4, 5, 6})), ElementsAre(7, 12, 18));
    EXPECT_EQ(pipeline.statistics().at(0).state, 1_MiB);
  }
  EXPECT_THAT(stage->events, ElementsAre("set up on cpu", "run", "run", "torn down"));
  EXPECT_REFUSAL("\"total\" has not said that its rows are independent",
                 Pipeline{model, on_hosts(1, 2)}.prepare(column({1, 2})));
}

TEST(CustomStage, MovesWithItsStateOnlyIfItMay) {
  for (const bool movable : {false, true}) {
    const auto stage = std::make_shared<Accumulator>();
    stage->movable = movable;
    Pipeline pipeline{model_of_width(1).add({"total", {"x"}, {"y"}}, stage),
                      {.devices = parse_devices("cpu@4MiB")}};
    EXPECT_THAT(y_for(pipeline, column({1})), ElementsAre(1));
    const auto move = [&] { pipeline.set_devices(parse_devices("cpu@1MiB,cpu@4MiB")); };
    if (movable) {
      move();
    } else {
      EXPECT_REFUSAL("\"total\" has not said that it may be moved", move());
    }
    EXPECT_THAT(y_for(pipeline, column({2})), ElementsAre(3));
    EXPECT_EQ(pipeline.statistics().back().device, movable ? 1 : 0);
    EXPECT_EQ(std::ranges::count(stage->events, "torn down"), movable ? 1 : 0);
    EXPECT_EQ(stage->events.rbegin()[1], movable ? "set up on cpu" : "run");
  }
}

TEST(CustomStage, GetsDenseTensorsAndMayGiveSeveral) {
  const auto sum_and_copy = [](StageCall& call) {
    copy_input(call);
    call.outputs[1].values<std::int64_t>()[0] = std::ssize(call.inputs[0].values<float>());
  };
  const auto types = [](const std::vector<TensorType>& inputs) {
    return Signature{{inputs[0], {ElementType::int64, {}}}};
  };
  Model model = model_of_width(3);
  model.add({"turn", {"x"}, {"turned"}}, [](const Expression& x) { return transpose(x, {1, 0}); });
  model.add({"own", {"turned"}, {"same", "size"}}, make_stage(sum_and_copy, {}, types));
  model.add({"add", {"same", "size"}, {"y"}, 1},
            [](const Expression& x, const Expression& size) { return x + cast(size, ElementType::float32); });
  Pipeline pipeline{model, on_hosts(2)};
  EXPECT_THAT(y_for(pipeline, {{"x", Tensor::of<float>({2, 3}, {1, 2, 3, 4, 5, 6})}}),
              ElementsAre(7, 10, 8, 11, 9, 12));
}

TEST(CustomStage, FailsOnlyItsOwnRequest) {
  const auto picky = [](StageCall& call) {
    if (call.inputs[0].values<float>()[0] < 0) throw std::domain_error{"negative"};
    copy_input(call);
  };
  Pipeline pipeline{
      model_of_width(1).add({"picky", {"x"}, {"y"}}, make_stage(picky, {.independent_rows = true})),
      on_hosts(2, 2)};
  auto bad = pipeline.submit(column({1, -1}));
  EXPECT_THAT(y_for(pipeline, column({3, 4})), ElementsAre(3, 4));
  try {
    bad.get();
    ADD_FAILURE() << "nothing was thrown";
  } catch (const StageError& error) {
    EXPECT_STREQ(error.what(), "stage \"picky\" failed on cpu: negative");
    EXPECT_THROW(error.rethrow_nested(), std::domain_error);
  }
}

TEST(CustomStage, MayFinishLater) {
  std::vector<std::jthread> helpers;
  const auto hand_over = [&](StageCall& call) {
    helpers.emplace_back([x = call.inputs[0], y = call.outputs[0], done = call.finish_later()] {
      std::this_thread::sleep_for(std::chrono::milliseconds{10});
      x.copy_to(y);
      const float first = x.values<float>()[0];  // The tensors are lent only until `done`.
      if (first == 0) return;
      done(first > 0 ? nullptr : std::make_exception_ptr(std::runtime_error{"too late"}));
      EXPECT_ERROR("twice", done(nullptr));
    });
  };
  Pipeline pipeline{model_of_width(1).add({"slow", {"x"}, {"y"}}, make_stage(hand_over)), on_hosts(1)};
  EXPECT_ERROR("too late", y_for(pipeline, column({-1})));
  EXPECT_ERROR("dropped", y_for(pipeline, column({0})));
  EXPECT_THAT(y_for(pipeline, column({7})), ElementsAre(7));
}

/// "kept" has as many of the rows of "x" as the first of them says, and rubbish after those.
Model first_rows() {
  const auto keep = [](StageCall& call) {
    copy_input(call);
    call.outputs[1].values<std::int64_t>()[0] = static_cast<std::int64_t>(call.inputs[0].values<float>()[0]);
  };
  const auto types = [](const std::vector<TensorType>& inputs) {
    return Signature{{inputs[0], {ElementType::int64, {}}}};
  };
  return model_of_width(1).add({"keep", {"x"}, {"kept", "count"}, 0},
                               make_stage(keep, {.counts_rows = true}, types));
}

TEST(CustomStage, MayGiveFewerRows) {
  Model model = first_rows();
  model.add({"copy", {"kept"}, {"copy"}}, make_stage(copy_input, {.independent_rows = true}));
  model.add({"next", {"copy"}, {"y"}, 1}, [](const Expression& x) { return x + 1; });
  Pipeline pipeline{model, on_hosts(2)};
  EXPECT_THAT(y_for(pipeline, column({2, 5, 9})), ElementsAre(3, 6));
  EXPECT_THAT(y_for(pipeline, column({0, 5, 9})), ElementsAre());
  EXPECT_THAT(y_for(pipeline, column({0})), ElementsAre());
  EXPECT_ERROR("counted 4 rows", y_for(pipeline, column({4, 5, 9})));
  EXPECT_THAT(pipeline.output_devices(), ElementsAre(testing::Key("count"), testing::Key("y")));
  const TemporaryFolder folder;
  EXPECT_REFUSAL("counts the rows of \"y\"",
                 Pipeline::run(model, {.tensors = column({2, 5, 9})}, folder / "y.npz", on_hosts(2)));

  const auto blind = [](const Expression& x) { return mean(x); };
  const auto aware = [](const Expression& x, const Expression& count) {
    return sum(x) / cast(count, ElementType::float32);
  };
  EXPECT_REFUSAL("stage \"mean\": \"kept\" may have fewer rows",
                 Pipeline(first_rows().add({"mean", {"kept"}, {"y"}}, blind), on_hosts(1)));
  Pipeline averaging{first_rows().add({"mean", {"kept", "count"}, {"y"}}, aware), on_hosts(1)};
  EXPECT_THAT(y_for(averaging, column({2, 5, 9})), ElementsAre(3.5));
}

/// Gives w * x, x * x, and x again, of which the last goes unused.
class ScaleAndSquare final : public DifferentiableStage {
 public:
  explicit ScaleAndSquare(bool recomputable) : recomputable_(recomputable) {}

  StageTraits traits() const override {
    return {.parameters = {{"w", Tensor::of<float>({}, {0.5})}},
            .independent_rows = true,
            .recomputable = recomputable_};
  }

  Signature signature(const std::vector<TensorType>& inputs) const override {
    return {std::vector(3, inputs[0])};
  }

  void run(StageCall& call) override {
    ++run_count;
    for (std::size_t index = 0; const float x : call.inputs[0].values<float>()) {
      call.outputs[0].values<float>()[index] = call.parameters.at("w").values<float>()[0] * x;
      call.outputs[1].values<float>()[index] = x * x;
      call.outputs[2].values<float>()[index++] = x;
    }
  }

  void backward(StageCall& call, const Gradients& gradients) override {
    float& for_weight = gradients.parameters.at("w").values<float>()[0] = 0;
    for (std::size_t index = 0; const float x : call.inputs[0].values<float>()) {
      const auto given = [&](int output) { return gradients.outputs[output].values<float>()[index]; };
      for_weight += given(0) * x;
      gradients.inputs[0].values<float>()[index] = given(0) * call.parameters.at("w").values<float>()[0] +
                                                   given(1) * 2 * call.outputs[2].values<float>()[index] +
                                                   given(2);
      ++index;
    }
  }

  int run_count = 0;

 private:
  bool recomputable_;
};

Model around_middle(const auto& middle) {
  Model model = model_of_width(3);
  model.add({"in", {"x"}, {"h"}}, [](const Expression& x) { return linear("in", x, 3, 4); });
  model.add({"middle", {"h"}, {"scaled", "squared", "unused"}}, middle);
  return model.add({"out", {"scaled", "squared"}, {"y"}},
                   [](const Expression& a, const Expression& b) { return linear("out", tanh(a) - b, 4, 2); });
}

TEST(CustomStage, LearnsAsTheSameFormulaDoes) {
  const Tensors batch{{"x", random_floats({8, 3}, 1)}, {"labels", random_floats({8, 2}, 2)}};
  const auto train = [&](const Model& model, int devices, TrainingOptions options) {
    options.output = "y";
    options.optimizer = TrainingOptions::Optimizer::sgd;
    options.learning_rate = 0.1;
    Trainer trainer{model, on_hosts(devices, 4), options};
    std::vector<float> figures(3);
    for (float& loss : figures) loss = static_cast<float>(trainer.step(batch));
    figures.push_back(floats_of(trainer.model().weight("middle/w"))[0]);
    return figures;
  };
  const auto formula = [](const Expression& x) {
    return std::vector{x * nn::parameter("middle/w", Tensor::of<float>({}, {0.5})), x * x, x};
  };
  const std::vector<float> expected = train(around_middle(formula), 1, {});
  ASSERT_NE(expected.back(), 0.5);

  for (const char* schedule : {"1f1b", "zb-h1", "zb-v"}) {
    const auto stage = std::make_shared<ScaleAndSquare>(false);
    EXPECT_THAT(
        train(around_middle(stage), 3, {.schedule = schedule, .recompute = TrainingOptions::Recompute::all}),
        is_close_to(expected));
    EXPECT_EQ(stage->run_count, 3 * 4);
  }
  const auto repeatable = std::make_shared<ScaleAndSquare>(true);
  EXPECT_THAT(train(around_middle(repeatable), 1, {.recompute = TrainingOptions::Recompute::all}),
              is_close_to(expected));
  EXPECT_EQ(repeatable->run_count, 2 * 3 * 4);
}

TEST(CustomStage, NeedsABackwardOnlyAfterATrainedWeight) {
  const auto layer = [](const Expression& x) { return linear("fc", x, 1, 1); };
  const auto step = [](const Model& model) {
    return Trainer{model, on_hosts(2), {.loss = TrainingOptions::Loss::output}}.step(column({1}));
  };
  const Model before =
      model_of_width(1).add({"own", {"x"}, {"h"}}, make_stage(copy_input)).add({"fc", {"h"}, {"y"}}, layer);
  EXPECT_FLOAT_EQ(step(before),
                  floats_of(before.weight("fc.weight"))[0] + floats_of(before.weight("fc.bias"))[0]);
  EXPECT_REFUSAL("stage \"own\", which has no backward",
                 step(model_of_width(1)
                          .add({"fc", {"x"}, {"h"}}, layer)
                          .add({"own", {"h"}, {"y"}}, make_stage(copy_input))));
}

}  // namespace
}  // namespace troupe::test
