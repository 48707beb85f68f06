// The files that people bring, and the disks that they write to, from the command line to the result.

#include "cli/command.h"
#include "io/conversion.h"
#include "io/file.h"
#include "models/tiny_models.h"

namespace troupe::cli {
namespace {

using testing::ElementsAre;

class Files : public Command {
 protected:
  static constexpr ElementType float32 = ElementType::float32;

  /// "y" is "x" times [[1, 2], [3, 4]].
  static test::OnnxFile product(const test::OnnxDimension& rows) {
    test::OnnxFile file;
    const auto w = file.initializer("w", Tensor::of<float>({2, 2}, {1, 2, 3, 4}));
    file.output("y", file.node("MatMul", {file.input("x", float32, {rows, 2}), w}));
    return file;
  }

  static std::map<std::string, std::string> everything_in(const std::filesystem::path& folder) {
    std::map<std::string, std::string> contents;
    for (const auto& entry : std::filesystem::recursive_directory_iterator{folder})
      contents[entry.path()] = entry.is_directory() ? "" : contents_of(entry);
    return contents;
  }

  const std::string run_ = "run model.onnx --input in.npz --output out.npz --devices cpu,cpu";
  const std::string train_ = "train model.onnx --data in.npz --devices cpu,cpu --optimizer sgd --no-shuffle";
};

TEST_F(Files, AnOutputMayBeAnInputOrAWeightAndAnInputUnused) {
  test::OnnxFile file = product(-1);
  file.input("unused", ElementType::int64, {-1});
  file.input("w", float32, {2, 2});
  file.outputs = {"x", "w", "y"};
  file.save("model.onnx");
  save_tensors("in.npz", {{"x", Tensor::of<float>({3, 2}, {1, 0, 0, 1, 1, 1})}});
  reported(run_ + " --micro-batches 2");
  EXPECT_THAT(floats_in("out.npz", "x"), ElementsAre(1, 0, 0, 1, 1, 1));
  EXPECT_THAT(floats_in("out.npz", "w"), ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(floats_in("out.npz", "y"), ElementsAre(1, 2, 3, 4, 4, 6));
}

TEST_F(Files, ABodyMayBeOfFloat16) {
  constexpr int onnx_float32 = 1;
  constexpr int onnx_float16 = 10;
  const Tensor weights =
      io::load(io::converted(io::stored(Tensor::of<float>({2, 2}, {1, 2, 3, 4})), ElementType::float16));
  test::OnnxFile file;
  const auto x = file.node("Cast", {file.input("x", float32, {"n", 2})}, {{"to", onnx_float16}});
  const auto h = file.node("MatMul", {x, file.initializer("w", weights)});
  file.output("y", file.node("Cast", {file.node("Relu", {h}, {}, "relu")}, {{"to", onnx_float32}}));
  file.save("model.onnx");
  save_tensors("in.npz",
               {{"x", Tensor::of<float>({2, 2}, {2049, 0, -2.5, 1})}});  // float16 has 2048 and 2050.
  reported(run_ + " --micro-batches 2 --cut relu");
  EXPECT_THAT(floats_in("out.npz", "y"), ElementsAre(2048, 4096, 0.5, 0));
}

TEST_F(Files, DataMayHaveOtherTypesExtraArraysAndFewerRowsThanMicroBatches) {
  product("n").save("model.onnx");
  for (const std::int64_t rows : {1, 3}) {
    save_tensors("in.npz", {{"x", Tensor::of({rows, 2}, std::vector<double>(2 * rows, 1))},
                            {"labels", Tensor::of({rows}, std::vector<std::int32_t>(rows, 0))},
                            {"extra", Tensor::of<float>({7}, std::vector<float>(7))}});
    EXPECT_EQ(reported(run_ + " --micro-batches 8")["micro_batches"], rows);
    EXPECT_EQ(floats_in("out.npz", "y").size(), 2 * rows);
    EXPECT_EQ(floats_in("out.npz", "y").back(), 6);
    EXPECT_NEAR(reported(train_ + " --micro-batches 8")["losses"][0].get<double>(), std::log(1 + std::exp(2)),
                1e-6);
  }
}

TEST_F(Files, DataThatCannotBeUsedIsRefusedByName) {
  product("n").save("model.onnx");
  const Tensor x = test::random_floats({2, 2}, 1);
  for (const std::int64_t label : {2, -1, -101}) {
    save_tensors("in.npz", {{"x", x}, {"labels", Tensor::of<std::int64_t>({2}, {0, label})}});
    expect_exit(2, train_ + " --save never.onnx", fmt::format("{} is out of range", label));
  }
  save_tensors("in.npz", {{"first", x}, {"second", x}});
  expect_exit(2, run_, R"(The data has "first", "second", and lacks "x")");
  expect_exit(2, train_, R"(The data has "first", "second")");
  io::write_file("in.npz", "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 8\n");
  expect_exit(2, run_, R"("in.npz" is a Git LFS pointer)");
}

TEST_F(Files, ASplitThatWouldChangeTheAnswerIsRefused) {
  save_tensors("in.npz",
               {{"x", test::random_floats({6, 2}, 1)}, {"labels", test::random_integers({6}, 2, 2)}});
  test::OnnxFile file = product("n");
  file.outputs.clear();
  file.output("z", file.node("Softmax", {"y"}, {{"axis", 0}}, "across"));
  file.save("model.onnx");
  expect_exit(2, run_ + " --micro-batches 2", R"(node "across")");
  expect_exit(2, train_ + " --micro-batches 2", R"(node "across")");

  file.inputs.front().dimensions.front() = 4;
  file.save("model.onnx");
  expect_exit(2, run_, "takes exactly 4 rows");
  expect_exit(2, train_ + " --batch-size 6", "takes exactly 4 rows");

  // It declares a free batch size, and then reshapes to the one that it was exported with.
  file = product("n");
  file.outputs.clear();
  file.output("z", file.node("Reshape", {"y", file.integers({6, 2})}));
  file.save("model.onnx");
  expect_exit(2, run_ + " --micro-batches 2", "--micro-batches 1");
  expect_exit(2, train_ + " --micro-batches 2", "Reshape");
  EXPECT_EQ(reported(run_)["micro_batches"], 1);
  reported(train_ + " --micro-batches 1");
}

TEST_F(Files, WhatLiesBeyondALimitIsRefused) {
  product("n").save("model.onnx");
  std::string devices = "cpu";
  for (int count = 1; count <= 1024; ++count) devices += ",cpu";
  for (const std::string plan :
       {"plan model.onnx --shape x=100000x2 ", "plan model.onnx --shape x=100000x2 --train "})
    expect_exit(2, fmt::format("{}--devices {}", plan, devices), "at most 1024 devices, not 1025");
  expect_exit(2, "plan model.onnx --shape x=100000x2 --train --micro-batches 65537", "65536 micro-batches");

  test::OnnxFile file;
  const auto condition = file.input("condition", ElementType::boolean, {});
  auto branch = std::make_shared<test::OnnxGraph>(test::OnnxGraph{.outputs = {condition}});
  const auto other = branch;
  for (int depth = 0; depth < 34; ++depth) {
    auto outer = std::make_shared<test::OnnxGraph>();
    outer->output(fmt::format("y{}", depth),
                  outer->node("If", {condition}, {{"then_branch", branch}, {"else_branch", other}}));
    branch = outer;
  }
  file.nodes = branch->nodes;
  file.outputs = branch->outputs;
  file.save("model.onnx");
  expect_exit(2, "plan model.onnx --set condition=1", "nested more than 32 deep");
}

TEST_F(Files, NoOutputReplacesAnInput) {
  namespace fs = std::filesystem;
  test::OnnxFile file = product("n");
  file.data_file = "weights.bin";
  file.save("model.onnx");
  const Tensor x = test::random_floats({4, 2}, 1);
  for (const char* name : {"in.npz", "eval.npz"})
    save_tensors(name, {{"x", x}, {"labels", test::random_integers({4}, 2, 2)}});
  save_tensors("x.npy", {{"x", x}});
  io::write_file("devices.txt", "cpu");
  io::write_file("own.csv", "0F0,0B0\n");
  reported(train_ + " --checkpoint kept");
  fs::create_directory_symlink(".", "here");
  fs::create_symlink("in.npz", "link.npz");
  fs::create_hard_link("in.npz", "twin.npz");
  fs::copy_file("x.npy", "request-0_micro-0_node-0_MatMul-0_input-0.npy");
  const std::string before = contents_of("in.npz") + contents_of("model.onnx") + contents_of("weights.bin");

  const auto expect_refused = [](const std::string& line) {
    expect_exit(2, line, "would replace the job's own");
  };
  const std::string run = "run model.onnx --input in.npz";
  const std::string plan = "plan model.onnx --input in.npz";
  const std::string profile = "profile model.onnx --input in.npz";
  for (const std::string data :
       {"in.npz", "./in.npz", "kept/../in.npz", "here/in.npz", "link.npz", "twin.npz", "weights.bin"}) {
    expect_refused(fmt::format("{} --output {}", run, data));
    expect_refused(fmt::format("{} --save {}", train_, data));
    expect_refused(fmt::format("{} --annotate {}", plan, data));
  }
  for (const char* input : {"in.npz", "model.onnx", "weights.bin"}) {
    for (const char* flag : {"--report", "--html", "--save-plan", "--memory-profile"}) {
      for (const std::string& job : {run_, train_, plan})
        expect_refused(fmt::format("{} {} {}", job, flag, input));
    }
    expect_refused(fmt::format("{} --trace {}", train_, input));
    expect_refused(fmt::format("{} --save-profile {}", profile, input));
    expect_refused(fmt::format("{} --node-stats {}", profile, input));
  }
  expect_refused("run model.onnx --input x=x.npy --output x.npy");
  expect_refused(
      "run model.onnx --input request-0_micro-0_node-0_MatMul-0_input-0.npy --output y.npy --dump * "
      "--dump-dir here");
  expect_refused(train_ + " --eval-data eval.npz --save eval.npz");
  expect_refused(train_ + " --schedule own.csv --report own.csv");
  expect_refused(train_ + " --checkpoint kept --resume --report kept/000001-step-1/manifest.json");
  expect_refused("schedule own.csv --html own.csv");
  expect_refused("demo --devices-file devices.txt --report devices.txt");
  EXPECT_TRUE(contents_of("in.npz") + contents_of("model.onnx") + contents_of("weights.bin") == before);

  expect_exit(2, train_ + " --save new.onnx --report here/new.onnx", "would both be written");
  expect_exit(2, train_ + " --report model.trained.onnx", "would both be written");
  reported(run_ + " --trace /dev/null --html /dev/null");
  reported(train_ + " --save model.onnx");
}

TEST_F(Files, AFullDiskChangesNoFile) {
  test::tiny_gpt().save("gpt.onnx");
  save_tensors("text.npz", {{"input_ids", test::random_integers({8, 16}, 1, 32)},
                            {"labels", test::random_integers({8, 16}, 2, 32)}});
  const std::string run = "run gpt.onnx --input text.npz --devices cpu,cpu --quiet --output ";
  const std::string train = "train gpt.onnx --data text.npz --devices cpu,cpu --quiet --steps ";
  const std::string checkpointing = " --checkpoint kept --keep 1 --resume";
  const std::vector<std::string> lines{run + "out.npz",
                                       run + "out.npy",
                                       run + "out.safetensors",
                                       train + "2 --save gpt.onnx",
                                       train + "200 --no-save --report long.json",
                                       train + "2 --no-save --trace trace.json",
                                       train + "2 --no-save --html page.html"};
  for (const std::string& line : lines) ASSERT_EQ(troupe(line).status, 0) << line;
  ASSERT_EQ(troupe(train + "2" + checkpointing).status, 0);
  const auto before = everything_in(".");
  {
    const FullDisk full{4096};
    for (const std::string& line : lines) expect_exit(1, line, "cannot write");
    expect_exit(1, train + "4" + checkpointing, "cannot write");
  }
  EXPECT_TRUE(everything_in(".") == before);
  EXPECT_EQ(reported(train + "4" + checkpointing)["first_step"], 2);
  expect_exit(1, train + "2 --no-save --report /dev/full", "No space left");
}

}  // namespace
}  // namespace troupe::cli
