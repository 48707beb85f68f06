// Sizes, branches and loops that depend on what the devices compute.

#include <numeric>

#include "api/support.h"

namespace troupe::test {
namespace {

class ComputedSizes : public testing::Test {
 protected:
  /// 100 numbers that repeat -2, -1, 0, 1, 2 from `shift` on.
  static Tensors ramp(int shift = 0) {
    std::vector<float> numbers(100);
    for (float& number : numbers) number = static_cast<float>(shift++ % 5 - 2);
    return {{"x", Tensor::of({1, 100}, numbers)}};
  }

  /// Multiplies by a large weight, which is `factor` times the identity.
  std::string scaled(const std::string& value, float factor, const std::string& name) {
    std::vector<float> matrix(10'000);
    for (std::size_t place = 0; place < 100; ++place) matrix[place * 101] = factor;
    return file.node("MatMul", {value, file.initializer(name + ".weight", Tensor::of({100, 100}, matrix))},
                     {}, name);
  }

  std::string total_of(const std::string& value) {
    return file.node("ReduceSum", {value}, {{"keepdims", 0}});
  }
  std::filesystem::path saved() const { return file.save(folder / "model.onnx"); }

  TemporaryFolder folder;
  OnnxFile file;
  std::string x = file.input("x", ElementType::float32, {"rows", 100});
};

TEST_F(ComputedSizes, SelectWhatEachRequestHas) {
  const std::string doubled = file.node("Reshape", {scaled(x, 2, "first"), file.integers({-1})});
  const std::string large = file.node("Compress", {doubled, file.node("Greater", {doubled, file.number(1)})});
  file.nodes.push_back({"Unique", {large}, {"y", "", "", "counts"}});
  file.outputs = {"y", "counts"};
  Pipeline pipeline{saved(), on_hosts(2)};
  for (const int shift : {0, 3}) {
    const Tensors outputs = pipeline.submit(ramp(shift)).get();
    EXPECT_THAT(floats_of(outputs.at("y")), testing::ElementsAre(2, 4));
    EXPECT_THAT(outputs.at("counts").values<std::int64_t>()[1], 20);
  }
  EXPECT_THAT(y_for(pipeline, {{"x", Tensor::of({1, 100}, std::vector<float>(100, 7))}}),
              testing::ElementsAre(14));
  EXPECT_THAT(y_for(pipeline, {{"x", Tensor::of({1, 100}, std::vector<float>(100, -7))}}),
              testing::IsEmpty());
}

TEST_F(ComputedSizes, AreCutWithTheWeightsOfEveryRoundInMind) {
  const std::string early = scaled(x, 2, "first");
  const std::string count =
      file.node("Cast", {file.node("ReduceMax", {early}, {{"keepdims", 0}})}, {{"to", 7}});
  const std::string repeats = file.node(
      "Concat", {file.node("Unsqueeze", {count, file.integers({0})}), file.integers({1})}, {{"axis", 0}});
  file.output("y", total_of(file.node("Abs", {scaled(file.node("Tile", {early, repeats}), 3, "second")})));

  Pipeline pipeline{saved(), on_hosts(2)};
  EXPECT_THAT(y_for(pipeline, ramp()), testing::ElementsAre(4 * 20 * 6 * 6));
  pipeline.prepare(ramp());  // Brings the statistics up to date.
  for (const StageStatistics& stage : pipeline.statistics()) EXPECT_NEAR(stage.state.count(), 40'000, 512);
}

TEST_F(ComputedSizes, AreRefusedASplit) {
  file.output("y", file.node("NonZero", {x}, {}, "pick"));
  Pipeline pipeline{saved(), on_hosts(2, 2)};
  EXPECT_REFUSAL("node \"pick\" has a size or a branch that depends on the data",
                 pipeline.submit({{"x", random_floats({2, 100}, 1)}}).get());
}

TEST_F(ComputedSizes, ChooseABranch) {
  const auto branch = [&](const char* type) {
    auto graph = std::make_shared<OnnxGraph>();
    graph->output(type, graph->node(type, {"kept"}, {}, type));
    return graph;
  };
  file.nodes.push_back({"Identity", {scaled(x, 2, "first")}, {"kept"}});
  const std::string is_positive = file.node("Greater", {total_of("kept"), file.number(0)});
  file.output("y", total_of(file.node("If", {is_positive},
                                      {{"then_branch", branch("Neg")}, {"else_branch", branch("Sign")}})));
  Pipeline pipeline{saved(), on_hosts(2)};
  EXPECT_THAT(y_for(pipeline, {{"x", Tensor::of({1, 100}, std::vector<float>(100, 3))}}),
              testing::ElementsAre(-600));
  EXPECT_THAT(y_for(pipeline, {{"x", Tensor::of({1, 100}, std::vector<float>(100, -3))}}),
              testing::ElementsAre(-100));
}

TEST_F(ComputedSizes, KeepTheirAnswersApartWhenBranchesShareACondition) {
  const auto giving = [](const OnnxNode& node) {
    return std::make_shared<OnnxGraph>(OnnxGraph{.nodes = {node}, .outputs = node.outputs});
  };
  const auto choice = [&](const std::string& condition, const OnnxNode& yes, const OnnxNode& no,
                          const std::string& output) {
    return OnnxNode{"If", {condition}, {output}, {{"then_branch", giving(yes)}, {"else_branch", giving(no)}}};
  };
  const auto of_x = [&](const std::string& type) { return OnnxNode{type, {x}, {type}}; };
  const std::string least = file.node("ReduceMin", {x}, {{"keepdims", 0}});
  const std::string shared = file.node("Less", {least, file.number(1)});
  const std::string is_negative = file.node("Less", {least, file.number(0)});
  const std::string is_positive = file.node("Greater", {least, file.number(0)});
  // The first reaches the shared condition only in the second round.
  file.nodes.push_back(choice(is_negative, choice(shared, of_x("Exp"), of_x("Sin"), "a"), of_x("Cos"), "z"));
  file.nodes.push_back(choice(shared, choice(is_positive, of_x("Abs"), of_x("Neg"), "b"), of_x("Relu"), "y"));
  file.outputs = {"z", "y"};
  Pipeline pipeline{saved(), on_hosts(1)};
  EXPECT_EQ(y_for(pipeline, ramp()).back(), -2);
}

TEST_F(ComputedSizes, MayLeaveALoopNothingToGoThrough) {
  const std::string flat = file.node("Reshape", {x, file.integers({-1})});
  const std::string large = file.node("Compress", {flat, file.node("Greater", {flat, file.number(1)})});
  const auto body = std::make_shared<OnnxGraph>();
  body->nodes.push_back({"Gather", {large, body->input("number", ElementType::int64, {})}, {"entry"}});
  body->nodes.push_back({"Identity", {body->input("goes_on", ElementType::boolean, {})}, {"still"}});
  body->outputs = {"still"};
  body->typed_outputs = {{"entry", ElementType::float32, {}}};
  file.output("y", file.node("Loop", {file.node("Size", {large}), ""}, {{"body", body}}));
  Pipeline pipeline{saved(), on_hosts(1)};
  EXPECT_EQ(y_for(pipeline, ramp()), std::vector<float>(20, 2));
  EXPECT_EQ(pipeline.submit({{"x", Tensor::of({1, 100}, std::vector<float>(100))}}).get().at("y").shape(),
            Shape{0});
}

TEST_F(ComputedSizes, EndALoop) {
  // Doubles the state until its sum reaches 1,000, and lists the sums.
  const auto body = std::make_shared<OnnxGraph>();
  body->input("number", ElementType::int64, {});
  body->input("goes_on", ElementType::boolean, {});
  body->nodes.push_back({"Mul", {body->input("state", ElementType::float32, {1, 100}), "two"}, {"next"}});
  body->nodes.push_back({"ReduceSum", {"next"}, {"sum"}, {{"keepdims", 0}}});
  body->nodes.push_back(
      {"Less", {"sum", body->initializer("limit", Tensor::of<float>({}, {1000}))}, {"is_small"}});
  body->outputs = {"is_small", "next", "sum"};
  file.nodes.push_back({"Identity", {file.number(2)}, {"two"}});
  file.nodes.push_back({"Loop",
                        {"", file.constant(Tensor::of<bool>({}, {true})), scaled(x, 1, "first")},
                        {"last", "y"},
                        {{"body", body}}});
  file.outputs = {"y"};
  Pipeline pipeline{saved(), on_hosts(2)};
  EXPECT_THAT(y_for(pipeline, {{"x", Tensor::of({1, 100}, std::vector<float>(100, 1))}}),
              testing::ElementsAre(200, 400, 800, 1600));
  EXPECT_THAT(y_for(pipeline, {{"x", Tensor::of({1, 100}, std::vector<float>(100, 3))}}),
              testing::ElementsAre(600, 1200));
}

TEST_F(ComputedSizes, MayFollowFromRandomNumbersWhichTheSeedDecides) {
  const std::string noise =
      file.node("RandomNormalLike", {file.node("Expand", {x, file.integers({100, 100})})},
                {{"mean", 3.0}, {"scale", 2.0}});
  const std::string flat = file.node("Reshape", {noise, file.integers({-1})});
  file.output("y", file.node("Compress", {flat, file.node("Greater", {flat, file.number(5)})}));
  const auto drawn = [&](std::uint64_t seed) {
    PipelineOptions options = on_hosts(2);
    options.seed = seed;
    Pipeline::run(Model{saved()}, {.tensors = ramp()}, folder / "y.npz", options);
    Pipeline pipeline{saved(), options};
    EXPECT_EQ(y_for(pipeline, ramp()), floats_of(load_tensors(folder / "y.npz").at("y")));
    return y_for(pipeline, ramp());
  };
  // Of a normal distribution, 15.87% lies beyond one deviation, and that has a mean of 1.525.
  const std::vector<float> tail = drawn(1);
  EXPECT_NEAR(tail.size(), 1587, 120);
  EXPECT_NEAR(std::reduce(tail.begin(), tail.end()) / static_cast<float>(tail.size()), 3 + 2 * 1.525, 0.1);
  EXPECT_NE(drawn(2), tail);
}

TEST_F(ComputedSizes, AreNoObstacleNorAreOperatorsThatTheOutputsDoNotNeed) {
  file.nodes.push_back({"Identity", {scaled(x, 2, "first")}, {"inner"}});
  file.output("z", file.node("Unheard", {"inner"}, {}, "odd"));
  EXPECT_REFUSAL("the operator Unheard, at \"odd\"", Pipeline(saved(), on_hosts(1)));
  PipelineOptions options = on_hosts(2);
  options.outputs = {"inner"};
  EXPECT_EQ(floats_of(Pipeline{saved(), options}.submit(ramp()).get().at("inner")).back(), 4);
}

}  // namespace
}  // namespace troupe::test
