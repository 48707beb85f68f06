// What is trained, what is saved, and which inputs are used. data/weights/make_fixtures.py has the modules.

#include "cli/command.h"
#include "models/onnx_file.h"

namespace troupe::cli {
namespace {

using testing::HasSubstr;

class Weights : public Command {
 protected:
  using Series = std::vector<double>;

  Weights() { std::filesystem::copy(CLI_FIXTURES "/weights", "weights"); }

  /// PyTorch's first four losses or, for `part` 1, the next four, with a new optimizer.
  static Series pytorch(const std::string& module, int part = 0) {
    const Series all = nlohmann::json::parse(contents_of("weights/answers.json")).at(module);
    return {all.begin() + 4 * part, all.begin() + 4 * part + 4};
  }

  static std::string job(const std::string& model, const std::string& module) {
    return fmt::format(
        "train {} --data weights/{}.npz --loss mse --steps 4 --lr 0.02 --no-shuffle --devices cpu,cpu "
        "--threads 1",
        model, module);
  }

  static std::string job_for(const std::string& module, const std::string& how) {
    return job(fmt::format("weights/{}.{}.onnx", module, how), module) + " --save trained.onnx";
  }

  static Series losses(const std::string& line) { return reported(line)["losses"]; }

  /// The saved model must also give PyTorch's outputs, and go on as PyTorch does with no flag.
  static void expect_as_pytorch(const std::string& module, const std::string& how,
                                const std::string& flags = "") {
    SCOPED_TRACE(module + ' ' + how + flags);
    const std::string data = fmt::format("weights/{}.npz", module);
    EXPECT_THAT(losses(job_for(module, how) + flags), near(pytorch(module)));
    EXPECT_THAT(outputs_of("trained.onnx --input " + data), near(floats_in(data, "trained")));
    EXPECT_THAT(losses(job("trained.onnx", module) + " --save again.onnx"), near(pytorch(module, 1)));
  }

  static std::vector<float> outputs_of(const std::string& arguments) {
    reported("run " + arguments + " --output out.npz --threads 1");
    return floats_in("out.npz", "y");
  }
};

TEST_F(Weights, OfClonesPartAndThoseOfAModuleThatIsCalledTwiceDoNot) {
  for (const char* how : {"script", "export", "unoptimized"}) expect_as_pytorch("clones", how);
}

TEST_F(Weights, TrainWhenTheFileListsThemAsInputs) {
  // Nothing is merged in such a file, so nothing tells the blocks' equal matrices that have no bias.
  expect_exit(2, job_for("clones", "listed"), "--untie");
  expect_as_pytorch("clones", "listed", " --untie *");
}

TEST_F(Weights, OfAnEmbeddingAndItsHeadStayTied) {
  for (const char* how : {"script", "export", "unoptimized", "stripped"}) expect_as_pytorch("language", how);
  const Series apart = losses(job_for("language", "script") + " --no-tie");
  EXPECT_THAT(apart, testing::Not(near(pytorch("language"))));
  EXPECT_EQ(losses(job_for("language", "script") + " --untie head"), apart);
}

TEST_F(Weights, FollowTheGraphSignature) {
  for (const char* how : {"export", "unoptimized"}) expect_as_pytorch("stated", how);
  expect_as_pytorch("shared", "export");
  expect_as_pytorch("copied", "export");
  EXPECT_THAT(troupe(job_for("stated", "export") + " --trainable projection").errors,
              HasSubstr(R"(16 numbers in 1 tensor: "projection")"));
}

TEST_F(Weights, ThatMayBeOneOrTwoAreRefusedUntilTheUserSays) {
  for (const std::string how : {"script", "stripped"}) {
    expect_exit(2, job_for("shared", how), "give --tie");
    expect_exit(2, job_for("shared", how) + " --untie nothing", R"("nothing" matches no weight)");
    expect_as_pytorch("shared", how, " --tie 2");
    expect_as_pytorch("shared", how, " --tie *");
    expect_as_pytorch("copied", how, " --untie 2");
    expect_as_pytorch("copied", how, " --no-tie");
    // It does not matter for what is frozen, or served.
    EXPECT_EQ(troupe(job_for("shared", how) + " --trainable *.bias").status, 0);
    EXPECT_EQ(outputs_of("weights/shared." + how + ".onnx --input weights/shared.npz").size(), 72);
  }
}

TEST_F(Weights, ThatTheExporterHasComputedWithAreRefused) {
  expect_exit(2, job_for("exponent", "export"), R"(a function of the parameter "log_scale")");
  EXPECT_EQ(troupe(job_for("exponent", "export") + " --freeze log_scale").status, 0);
  expect_as_pytorch("exponent", "unoptimized");
  expect_exit(2, job_for("penalised", "script"), "export with do_constant_folding=False");
  expect_as_pytorch("penalised", "unoptimized");
}

TEST_F(Weights, ThatTheExporterHasDroppedAreRefused) {
  expect_exit(2, job_for("parallel", "export"), R"(dropped the layer of "right.)");
  expect_as_pytorch("parallel", "unoptimized");
  expect_exit(2, job_for("neutral", "export"), R"(dropped the parameter "scale")");
  expect_as_pytorch("neutral", "script");
}

TEST_F(Weights, ThatAreSplitOrRearrangedPartOnlyBetweenModules) {
  expect_as_pytorch("chunks", "export");
  expect_as_pytorch("shared_chunks", "export");
  expect_as_pytorch("recurrent", "script");
}

TEST_F(Weights, OfABatchNormalisationTrainInTheModeThatItWasExportedIn) {
  expect_exit(2, job_for("normalised", "export"), "optimize=False");
  EXPECT_THAT(losses(job_for("normalised", "unoptimized") + " --micro-batches 1"),
              near(pytorch("normalised")));
}

TEST_F(Weights, AreSavedForInference) {
  test::OnnxFile file;
  const auto list = [&](const char* name, float value) {
    return file.initializer(name, Tensor::of<float>({1}, {value}));
  };
  file.nodes = {{"BatchNormalization",
                 {file.input("x", ElementType::float32, {"n", 1}), list("scale", 2), list("bias", 1),
                  list("mean", 0), list("variance", 1)},
                 {"normal", "new mean", "new variance"},
                 {{"training_mode", 1}, {"momentum", 0.0}, {"epsilon", 1e-9}}}};
  file.output(
      "y", file.node("Dropout", {"normal", file.number(0.5), file.constant(Tensor::of<bool>({}, {true}))}));
  file.outputs.emplace_back("new mean");
  file.save("model.onnx");
  const Tensor x = Tensor::of<float>({4, 1}, {1, 3, 5, 7});
  save_tensors("data.npz", {{"x", x}, {"labels", x}});
  save_tensors("centre.npz", {{"x", Tensor::of<float>({32, 1}, std::vector<float>(32, 4))}});
  reported(
      "train model.onnx --data data.npz --loss mse --steps 1 --lr 1e-9 --micro-batches 1 --save "
      "trained.onnx");

  // The running mean is now the batch's, so that gives the bias.
  EXPECT_THAT(outputs_of("trained.onnx --input centre.npz"), near(std::vector<float>(32, 1)));
  EXPECT_THAT(floats_in("out.npz", "new mean"), near(std::vector{4}));

  reported("plan model.onnx --input data.npz --devices cpu --annotate annotated.onnx");
  EXPECT_THAT(outputs_of("annotated.onnx --input centre.npz --outputs y --micro-batches 1"),
              testing::Contains(0));
}

TEST_F(Weights, StandInForAnInputOnlyUntilItIsGiven) {
  test::OnnxFile file;
  file.initializer(file.input("temperature", ElementType::float32, {1}), Tensor::of<float>({1}, {2}));
  file.initializer(file.input("offset", ElementType::float32, {"n"}), Tensor::of<float>({1}, {0}));
  file.output(
      "y", file.node("Add", {file.node("Div", {file.input("x", ElementType::float32, {"n"}), "temperature"}),
                             "offset"}));
  file.save("model.onnx");
  save_tensors("x.npy", {{"x", Tensor::of<float>({4}, {4, 8, 12, 16})}});
  save_tensors("four.npy", {{"four", Tensor::of<float>({1}, {4})}});
  const std::string model = "model.onnx --micro-batches 2 --input x.npy";
  EXPECT_THAT(outputs_of(model), testing::ElementsAre(2, 4, 6, 8));
  EXPECT_THAT(outputs_of(model + " --input temperature=four.npy"), testing::ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(outputs_of(model + " --set temperature=1 --input offset=x.npy"),
              testing::ElementsAre(8, 16, 24, 32));
  expect_exit(2, "run " + model + " --input temprature=four.npy --output other.npz",
              R"(given as "temprature")");
  expect_exit(2, "run " + model + " --input temperature=x.npy --output other.npz", "has the shape [1]");
  EXPECT_THAT(troupe("inspect model.onnx").out, HasSubstr(R"(may be given: "temperature", "offset")"));
}

}  // namespace
}  // namespace troupe::cli
