#include "seeing/seeing.h"

#include <cmath>

#include "pipeline/runtime/stage/recording.h"

namespace troupe::cli {
namespace {

using nlohmann::json;
using testing::HasSubstr;
using testing::Not;

constexpr const char* every_switch =
    " --trace trace.json --html page.html --nvtx nodes --dump * --check-finite";

std::vector<json> events_of(const std::string& category, const std::string& phase = "X") {
  const json trace = json::parse(contents_of("trace.json"));
  std::vector<json> found;
  for (const json& event : trace["traceEvents"]) {
    if (event.value("cat", "") == category && event["ph"] == phase) found.push_back(event);
  }
  return found;
}

json page_data() {
  const std::string page = contents_of("page.html");
  const std::size_t start = page.find('{', page.find("application/json"));
  return json::parse(page.substr(start, page.find("</script", start) - start));
}

std::vector<float> dumped(const std::string& name) {
  const Tensor tensor = io::load(io::open_tensor("dumps/step-0_micro-0_" + name + ".npy"));
  return {tensor.values<float>().begin(), tensor.values<float>().end()};
}

TEST_F(Seeing, NoSwitchChangesABit) {
  test::tiny_gpt({.layers = 1, .dropout = 0.1F}).save("gpt.onnx");
  save_tensors("gpt.npz", {{"input_ids", test::random_integers({4, 6}, 1, 32)},
                           {"labels", test::random_integers({4, 6}, 2, 32)}});
  for (const std::string line :
       {"train gpt.onnx --data gpt.npz --schedule zb-v --devices cpu,cpu --recompute all",
        "train gpt.onnx --data gpt.npz --schedule 1f1b --devices cpu,cpu,cpu",
        "train image.onnx --data image.npz --schedule gpipe --devices cpu,cpu"}) {
    const std::string job = line + " --threads 1 --micro-batches 2 --steps 2 --save ";
    EXPECT_EQ(reported(job + "plain.onnx")["losses"], reported(job + "seen.onnx" + every_switch)["losses"])
        << line;
    EXPECT_TRUE(contents_of("plain.onnx") == contents_of("seen.onnx")) << line;
  }
}

TEST_F(Seeing, DumpsHoldWhatFusionHidesAndEachNodesShareOfAGradient) {
  // The product is fused into the sum, which two nodes read: y = tanh(s) + s * s.
  test::OnnxFile file;
  const auto x = file.input("x", ElementType::float32, {"batch", 1});
  const auto product =
      file.node("MatMul", {x, file.initializer("w", Tensor::of<float>({1, 2}, {0.5, -1}))}, {}, "product");
  const auto sum =
      file.node("Add", {product, file.initializer("b", Tensor::of<float>({2}, {0.25, 1}))}, {}, "sum");
  const auto bent = file.node("Tanh", {sum}, {}, "bend");
  file.output("y", file.node("Add", {bent, file.node("Mul", {sum, sum}, {}, "square")}, {}, "join"));
  file.save("small.onnx");
  save_tensors("small.npz",
               {{"x", Tensor::of<float>({1, 1}, {1.5})}, {"labels", Tensor::of<float>({1, 2}, {0, 0})}});

  std::vector<double> through_tanh;
  std::vector<double> whole;
  for (const double s : {1.0, -0.5}) {
    const double dy = std::tanh(s) + s * s;  // Of the mean of two squares.
    through_tanh.push_back(dy * (1 - std::pow(std::tanh(s), 2)));
    whole.push_back(through_tanh.back() + dy * 2 * s);
  }
  for (const std::string devices : layouts) {
    SCOPED_TRACE(devices);
    std::filesystem::remove_all("dumps");
    const Outcome outcome = troupe(
        "train small.onnx --data small.npz --steps 1 --schedule 1f1b --cut bend --dump MatMul --dump b?nd "
        "--dump-dir dumps --devices " +
        devices);
    ASSERT_EQ(outcome.status, 0) << outcome.errors;
    EXPECT_THAT(outcome.out,
                HasSubstr("node \"bend\" (Tanh), backward, step 0, micro-batch 0, stage 1 on c"));
    EXPECT_THAT(outcome.out,
                HasSubstr("  output 0 \"product.out\": float32[1, 2]\n    [0.75, -1.5]\n"
                          "    min -1.5  max 0.75  mean -0.375  deviation 1.125  non-finite 0\n"));
    EXPECT_THAT(outcome.out, Not(HasSubstr("node \"square\"")));
    EXPECT_THAT(dumped("node-0_product_output-0"), near(std::vector{0.75, -1.5}));
    EXPECT_THAT(dumped("node-0_product_gradient-of-output-0"), near(whole));
    EXPECT_THAT(dumped("node-0_product_gradient-of-input-1"),
                near(std::vector{1.5 * whole[0], 1.5 * whole[1]}));
    EXPECT_THAT(dumped("node-2_bend_gradient-of-input-0"), near(through_tanh));
  }
}

TEST_F(Seeing, DumpsReadEveryElementTypeAndEmptyTensors) {
  test::OnnxFile file;
  const auto x = file.input("x", ElementType::float32, {3});
  for (const std::int64_t to : {1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 16})
    file.output(fmt::format("y{}", to), file.node("Cast", {x}, {{"to", to}}));
  file.output("none", file.node("Slice", {x, file.integers({1}), file.integers({1})}));
  file.save("types.onnx");
  save_tensors("x.npy", {{"x", Tensor::of<float>({3}, {0, 3, 96})}});
  const Outcome outcome = troupe(
      "run types.onnx --input x.npy --output y.npz --devices cpu --micro-batches 1 --dump * --dump-dir "
      "dumps");
  for (int type = 0; type < static_cast<int>(ElementType::boolean); ++type) {
    EXPECT_THAT(outcome.out, HasSubstr(": " + to_string(static_cast<ElementType>(type)) +
                                       "[3]\n    [0, 3, 96]\n    min 0  max 96  mean 33 "));
  }
  EXPECT_THAT(outcome.out, HasSubstr("[false, true, true]"));
  EXPECT_THAT(outcome.out, HasSubstr("float32[0]\n    []\n"));
}

TEST_F(Seeing, CheckFiniteNamesTheNodeThatMakesTheFirstNan) {
  test::OnnxFile file;
  const auto x = file.input("x", ElementType::float32, {"batch", 1});
  const auto scaled = file.node("MatMul", {x, file.initializer("w", Tensor::of<float>({1, 1}, {1}))});
  file.output("y", file.node("Tanh", {file.node("Sqrt", {scaled}, {}, "root")}));
  file.save("root.onnx");
  for (const std::string devices : layouts) {
    const std::string job =
        "train root.onnx --data root.npz --steps 1 --no-shuffle --micro-batches 2 --schedule 1f1b "
        "--check-finite --devices " +
        devices;
    const auto give = [](float second) {
      save_tensors("root.npz", {{"x", Tensor::of<float>({2, 1}, {1, second})},
                                {"labels", Tensor::of<float>({2, 1}, {0, 0})}});
    };
    give(-1);
    expect_exit(1, job, "node \"root\" (Sqrt), forward, step 0, micro-batch 1");
    give(0);  // A gradient of 0 meets an infinite slope.
    expect_exit(1, job, "node \"root\" (Sqrt), backward, step 0, micro-batch 1");
    give(4);
    reported(job);
  }
}

TEST_F(Seeing, AFailedJobLeavesTheTraceOfWhatRan) {
  test::tiny_gpt({.layers = 1}).save("gpt.onnx");
  const Tensor tokens = test::random_integers({4, 6}, 1, 32);
  tokens.values<std::int64_t>().back() = 32;
  save_tensors("gpt.npz", {{"input_ids", tokens}, {"labels", test::random_integers({4, 6}, 2, 32)}});
  for (const std::string job : {"train gpt.onnx --data gpt.npz --no-shuffle --batch-size 2",
                                "run gpt.onnx --input gpt.npz --output out.npz --micro-batches 4"}) {
    std::filesystem::remove("failed.json");
    EXPECT_THAT(troupe(job + " --devices cpu --trace failed.json").errors,
                testing::HasSubstr("out of range"));
    EXPECT_THAT(nlohmann::json::parse(contents_of("failed.json")).dump(), testing::HasSubstr("0F0")) << job;
  }
}

TEST_F(Seeing, TheTraceHasNodesWithinActionsArrowsAndMemory) {
  for (const std::string devices : layouts) {
    SCOPED_TRACE(devices);
    const json report = reported(
        train_mlp + (" --steps 3 --capture 1 --schedule 1f1b --trace trace.json --devices " + devices));
    const std::vector<json> actions = events_of("Action");
    EXPECT_EQ(std::ranges::count_if(
                  actions, [](const json& action) { return action["name"].get<std::string>().size() == 3; }),
              16);
    const auto end_of = [](const json& event) {
      return event["ts"].get<double>() + event["dur"].get<double>();
    };
    const std::vector<json> nodes = events_of("Node");
    EXPECT_GE(nodes.size(), 8 * 7);
    for (const json& node : nodes) {
      const auto holds = [&](const json& action) {
        return action["tid"] == node["tid"] && action["ts"] <= node["ts"] &&
               end_of(node) < end_of(action) + 1e-4;
      };
      EXPECT_TRUE(node["dur"] >= 0 && std::ranges::any_of(actions, holds)) << node;
    }
    EXPECT_EQ(events_of("Transfer", "f").size(), 8);
    EXPECT_EQ(events_of("Job", "b").at(0)["name"], "step 1");
    std::map<int, std::set<std::size_t>> levels;
    for (const json& counter : events_of("", "C"))
      levels[counter["pid"]].insert(counter["args"]["bytes in use"].get<std::size_t>());
    for (int rank = 0; rank < 2; ++rank) {
      EXPECT_GT(levels[rank + 2].size(), 2);
      EXPECT_GE(*levels[rank + 2].begin(), report["stages"][rank]["weight_bytes"].get<std::size_t>());
    }
  }
}

TEST_F(Seeing, AbsentInputsAndOutputsCountForNothing) {
  test::OnnxFile file;
  const auto x = file.input("x", ElementType::float32, {5, 1, 3});
  const auto weights = [&](const char* name, const Shape& shape) {
    return file.initializer(name, test::random_floats(shape, 1));
  };
  file.nodes.push_back(
      {"LSTM",
       {x, weights("w", {1, 8, 3}), weights("r", {1, 8, 2}), "", "", weights("h", {1, 1, 2})},
       {"", "last", ""},
       {{"hidden_size", 2}},
       "cell"});
  file.output("y", file.node("Clip", {"last", "", weights("most", {})}, {}, "clip"));
  file.save("lstm.onnx");
  save_tensors("x.npy", {{"x", test::random_floats({5, 1, 3}, 2)}});
  reported(std::string{"run lstm.onnx --input x.npy --output y.npy --devices cpu,cpu --micro-batches 1"} +
           every_switch);
  std::map<std::string, json> fields;
  for (const json& node : events_of("Node")) fields[node["name"]] = node["args"];
  EXPECT_EQ(fields["cell_kernel_time"],
            json::parse(R"({"op_name": "LSTM", "provider": "troupe", "node_index": "0",
      "activation_size": "60", "parameter_size": "168", "output_size": "8", "output_type_shape": [{"float": [1, 1, 2]}],
      "input_type_shape": [{"float": [5, 1, 3]}, {"float": [1, 8, 3]}, {"float": [1, 8, 2]}, {"float": [1, 1, 2]}]})"));
  EXPECT_EQ(fields["clip_kernel_time"]["input_type_shape"],
            json::parse(R"([{"float": [1, 1, 2]}, {"float": []}])"));
}

TEST_F(Seeing, NamesStayText) {
  const std::vector<std::string> names{"</script><!--", "a\"b',c\\", "two\nlines",
                                       "../слой/层",    "two/lines", "@script@"};
  test::OnnxFile file;
  std::string value = file.input("x", ElementType::float32, {"batch", 8});
  for (const std::string& name : names) value = file.node("Tanh", {value}, {}, name);
  file.output("y", value);
  file.save("names.onnx");
  save_tensors("x.npy", {{"x", test::random_floats({2, 8}, 1)}});
  const Outcome outcome = troupe(
      std::string{
          "run names.onnx --input x.npy --output y.npy --devices cpu --micro-batches 1 --dump-dir dumps"} +
      every_switch);
  const std::vector<json> nodes = events_of("Node");
  ASSERT_EQ(nodes.size(), names.size());
  for (std::size_t index = 0; index < names.size(); ++index) {
    EXPECT_EQ(nodes[index]["name"], names[index] + "_kernel_time");
    EXPECT_THAT(outcome.out, HasSubstr("node " + quote(names[index]) + " (Tanh)"));
  }
  EXPECT_EQ(entries_of("dumps").size(), 2 * names.size());
  EXPECT_EQ(page_data()["stages"][0]["first"], names.front());
  EXPECT_EQ(page_data()["stages"][0]["last"], names.back());
}

TEST_F(Seeing, ThePageShowsRunsPlansAndSchedules) {
  const json report =
      reported(train_mlp + std::string{" --devices cpu,cpu --schedule 1f1b --steps 3 --html page.html"});
  EXPECT_EQ(page_data()["training"]["losses"], report["losses"]);
  EXPECT_EQ(page_data()["measured"]["rows"][1]["bars"].size(),
            page_data()["predicted"]["rows"][1]["bars"].size());
  EXPECT_EQ(page_data()["devices"][1]["reserved"], report["devices"][1]["planned_bytes"]);

  reported("plan mlp.onnx --shape x=8x8 --devices cpu,cpu --cut tanh0 --micro-batches 4 --html page.html");
  EXPECT_FALSE(page_data().contains("measured"));
  EXPECT_EQ(page_data()["stages"][1]["first"], "tanh0");
  EXPECT_THAT(page_data()["findings"].dump(), HasSubstr("cpu 1 is the bottleneck"));

  // The bubble of 1F1B is (p - 1) / (m + p - 1).
  ASSERT_EQ(troupe("schedule 1f1b --ranks 4 --micro-batches 9 --html page.html").status, 0);
  ASSERT_EQ(page_data()["findings"].size(), 1);
  EXPECT_DOUBLE_EQ(page_data()["findings"][0]["share"], 0.25);
  EXPECT_THAT(page_data()["findings"][0]["remedy"].dump(), HasSubstr("zb-h"));
}

TEST_F(Seeing, BadSwitchesAreRefusedBeforeAnyWork) {
  const std::string job = train_mlp + std::string{" --devices cpu "};
  expect_exit(2, job + "--dump Conv", "the pattern \"Conv\" matches no node");
  expect_exit(2, job + "--dump-dir dumps", "no pattern");
  expect_exit(2, job + "--capture 3:1", "holds nothing");
  expect_exit(2, job + "--trace missing/trace.json", "missing");
}

TEST(Recording, KeepsOnlyTheLatest) {
  using pipeline::Recording;
  Recording recording;
  for (std::int64_t index = 0; index < std::int64_t{Recording::spans_max} + 7; ++index)
    recording.add({.micro_batch = index, .nodes = {{}, {}}});
  EXPECT_EQ(recording.spans().size(), Recording::spans_max);
  EXPECT_EQ(recording.spans().front().micro_batch, 7);
  EXPECT_EQ(recording.spans().back().nodes.size(), 2);
  EXPECT_EQ(std::ranges::count_if(recording.spans(), [](const auto& span) { return !span.nodes.empty(); }),
            Recording::nodes_max / 2);
}

}  // namespace
}  // namespace troupe::cli
