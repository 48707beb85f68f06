#include "cli/command.h"
#include "models/tiny_models.h"

namespace troupe::cli {
namespace {

using testing::HasSubstr;

class Inference : public Command {};

TEST_F(Inference, GivesPyTorchsOutputsBitForBitOnAnyDevices) {
  std::set<std::vector<float>> results;
  for (const char* devices : {"cpu", "cpu,cpu", "cpu,cpu,cpu", "cpu,cpu,cpu,cpu,cpu"}) {
    const auto report = reported(fmt::format(
        "run language.onnx --input language.npz --output out.npz --threads 1 --micro-batches 3 --devices {}",
        devices));
    EXPECT_THAT(floats_in("out.npz", "output"), near(floats_in("language.npz", "output")));
    results.insert(floats_in("out.npz", "output"));
    EXPECT_EQ(report["micro_batches"], 3);
    EXPECT_FALSE(report.contains("losses"));
    for (const auto& device : report["devices"]) EXPECT_EQ(device["peak_bytes"], device["planned_bytes"]);
  }
  EXPECT_EQ(results.size(), 1);
}

TEST_F(Inference, CutsWhereItIsTold) {
  test::tiny_mlp().save("mlp.onnx");
  const auto report = reported("plan mlp.onnx --shape x=8x8 --devices cpu,cpu,cpu --cut tanh0 --cut fc3");
  EXPECT_EQ(report["stages"][0]["nodes"], nlohmann::json::array({"fc0"}));
  EXPECT_EQ(report["stages"][0]["weight_bytes"], (8 * 16 + 16) * 4);
  EXPECT_EQ(report["stages"][2]["nodes"].front(), "fc3");
  expect_exit(2, "plan mlp.onnx --shape x=8x8 --devices cpu,cpu --cut nowhere", "no such node");
  expect_exit(2, "plan mlp.onnx --shape x=8x8 --devices cpu --cut fc1", "fewer cuts or more devices");
}

TEST_F(Inference, SpreadsAModelByCapacityOrRefusesWithTheNumbers) {
  test::OnnxFile file = test::tiny_mlp({256, 256, 256, 256, 256});
  file.data_file = "wide.data";
  file.save("wide.onnx");
  save_tensors("in.npz", {{"x", test::random_floats({6, 256}, 1)}});
  const std::string run = "run wide.onnx --input in.npz --output out.npz --threads 1 --devices ";
  const auto roomy = reported(run + "cpu");
  const std::size_t layer = (256 * 256 + 256) * 4;
  const std::size_t rest = roomy["devices"][0]["planned_bytes"].get<std::size_t>() - 4 * layer + 32'000;

  const auto report = reported(run + fmt::format("cpu@{},cpu@{}", 3 * layer + rest, layer + rest));
  EXPECT_EQ(report["stages"][0]["weight_bytes"], 3 * layer);
  EXPECT_EQ(report["stages"][1]["weight_bytes"], layer);
  expect_exit(2, run + "cpu@500kB,cpu@0.5MB", "the devices offer 1000000 bytes");

  std::filesystem::remove("wide.data");
  EXPECT_THAT(troupe("plan wide.onnx --shape x=6x256 --devices cuda:6@1GiB,cuda:7@1GiB").out,
              HasSubstr("1 cuda:7"));
  expect_exit(2, run + "cpu", "wide.data");
}

TEST_F(Inference, PadsTheLastMicroBatchOfAModelWithAFixedBatchSize) {
  test::OnnxFile file;
  const auto x = file.input("x", ElementType::float32, {4, 2});
  file.output("y", file.node("Mul", {x, file.input("scale", ElementType::float32, {})}));
  file.output("unwanted", file.node("Relu", {x}));
  file.save("fixed.onnx");
  save_tensors("x.npy", {{"x", Tensor::of<double>({5, 2}, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9})}});
  const auto report = reported(
      "run fixed.onnx --input x.npy --set scale=2 --outputs y --output y.safetensors --devices cpu,cpu");
  EXPECT_EQ(report["micro_batches"], 2);
  EXPECT_THAT(floats_in("y.safetensors", "y"), testing::ElementsAre(0, 2, 4, 6, 8, 10, 12, 14, 16, 18));
  EXPECT_THAT(io::open_tensors("y.safetensors").names(), testing::ElementsAre("y"));
}

TEST_F(Inference, TellsRowsFromInputsThatGoWhole) {
  test::OnnxFile file;
  const auto x = file.input("x", ElementType::float32, {"batch", "length"});
  const auto positions = file.input("positions", ElementType::float32, {"length"});
  const auto weights = file.input("weights", ElementType::float32, {"batch", 1});
  file.output("y", file.node("Mul", {file.node("Add", {x, positions}), weights}));
  file.save("sum.onnx");
  Tensors inputs{{"x", Tensor::of<float>({2, 2}, {1, 2, 3, 4})},
                 {"positions", Tensor::of<float>({2}, {10, 20})},
                 {"weights", Tensor::of<float>({2, 1}, {1, -1})}};
  save_tensors("in.npz", inputs);
  const std::string run = "run sum.onnx --input in.npz --output out.npz --micro-batches 2";
  reported(run);
  EXPECT_THAT(floats_in("out.npz", "y"), testing::ElementsAre(11, 22, -13, -24));

  inputs["weights"] = Tensor::of<float>({1, 1}, {2});
  save_tensors("in.npz", inputs);
  expect_exit(2, run, R"("x" has 2 and "weights" has 1)");
  reported(run + " --whole weights");
  EXPECT_THAT(floats_in("out.npz", "y"), testing::ElementsAre(22, 44, 26, 48));
}

TEST_F(Inference, RefusesBadInputAndLeavesNoFile) {
  save_tensors("beyond.npz", {{"input_ids", Tensor::of<std::int32_t>({1, 5}, {0, 1, 2, 3, 99})}});
  save_tensors("short.npz", {{"input_ids", Tensor::of<std::int64_t>({1, 2}, {0, 1})}});
  const std::string run = "run language.onnx --output out.npz --input ";
  expect_exit(2, run + "image.npz", R"(The data has "image")");
  expect_exit(2, run + "beyond.npz", "the index 99 is out of range for 12 entries");
  expect_exit(2, run + "short.npz", "has the shape [batch, 5]");
  expect_exit(2, run + "language.npz --devices cuda:0", "cuda:0");
  expect_exit(2, run + "language.npz --devices cpu@lots", "lots");
  expect_exit(2, run + "language.npz --micro-batches 0", "0 is not a number above 0");
  expect_exit(2, run + "language.npz --outputs nothing", "nothing");
  expect_exit(2, run + "language.npz --report missing/report.json", "missing/report.json");
  expect_exit(2, "run absent.onnx --input language.npz --output out.npz", "absent.onnx");
  expect_exit(2, "plan language.onnx --shape input_ids=2by5", "sizes like NAME=8x128");
}

TEST_F(Inference, ChecksKernelsAndLinks) {
  const Outcome outcome = troupe("devices --check --devices cpu,cpu");
  EXPECT_EQ(outcome.status, 0) << outcome.out;
  EXPECT_THAT(outcome.out, testing::AllOf(HasSubstr("kernel cases agree"), HasSubstr("unharmed")));
}

TEST_F(Inference, ListsDevicesAndSchedules) {
  EXPECT_THAT(troupe("devices --devices cpu@1.5GiB --threads 3").out, HasSubstr("1.5 GiB  3 threads"));
  const auto figures =
      nlohmann::json::parse(troupe("schedule gpipe --ranks 4 --micro-batches 8 --costs 1,1,1,0 --json").out);
  EXPECT_EQ(figures["makespan"], (8 + 3) * 3);
}

}  // namespace
}  // namespace troupe::cli
