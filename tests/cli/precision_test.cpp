#include <cmath>

#include "cli/command.h"
#include "io/conversion.h"

namespace troupe::cli {
namespace {

class MixedPrecision : public Command {
 protected:
  using Numbers = std::vector<double>;

  /// Under PyTorch's autocast, from data/make_fixtures.py.
  static Numbers answer(const std::string& name) {
    return nlohmann::json::parse(contents_of("answers.json"))[name];
  }

  static Numbers losses_of(const std::string& line) { return reported(line)["losses"]; }

  static Numbers output_in(const std::string& file) {
    const Tensor wide = io::load(io::converted(io::open_tensors(file).at("output"), ElementType::float64));
    return {wide.values<double>().begin(), wide.values<double>().end()};
  }

  static double largest_gap(const Numbers& actual, const Numbers& expected) {
    EXPECT_EQ(actual.size(), expected.size());
    double gap = 0;
    for (std::size_t index = 0; index < std::min(actual.size(), expected.size()); ++index)
      gap = std::max(gap, std::isnan(actual[index]) ? INFINITY : std::abs(actual[index] - expected[index]));
    return gap;
  }

  static std::int64_t weight_bytes(const nlohmann::json& report) {
    return report["stages"][0]["weight_bytes"];
  }

  const std::string serve_ =
      " --input language.npz --output out.npz --devices cpu --threads 1 --micro-batches 2";
  const std::string job_ =
      " --data language.npz --batch-size 10 --threads 1 --no-shuffle --micro-batches 2 --optimizer sgd --lr "
      "0.1";
  const std::string bf16_ = "train language.onnx --precision bf16" + job_;
};

TEST_F(MixedPrecision, ServesAsCloselyAsTheTypeAllowsWithHalfTheWeights) {
  const Numbers exact = output_in("language.npz");
  const auto full = reported("run language.onnx --precision tf32" + serve_);
  EXPECT_LT(largest_gap(output_in("out.npz"), exact), 2e-5);
  for (const auto& [precision, unit] : {std::pair{"bf16", 0x1p-8}, {"fp16", 0x1p-11}}) {
    const auto report = reported("run language.onnx" + serve_ + " --precision " + precision);
    EXPECT_EQ(tensor_in("out.npz", "output").element(), ElementType::float32);
    EXPECT_THAT(largest_gap(output_in("out.npz"), exact) / unit,
                testing::AllOf(testing::Gt(1), testing::Lt(16)));
    // All but the normalisation's 16 numbers.
    EXPECT_LE(weight_bytes(report), weight_bytes(full) / 2 + 32) << precision;
  }
}

TEST_F(MixedPrecision, ServesAFloat16ModelInAnyPrecisionAndKeepsItsOutputType) {
  for (const char* precision : {"model", "fp32", "bf16", "fp16"}) {
    reported("run language16.onnx" + serve_ + " --precision " + precision);
    EXPECT_EQ(tensor_in("out.npz", "output").element(), ElementType::float16);
    EXPECT_LT(largest_gap(output_in("out.npz"), output_in("language.npz")),
              precision == std::string{"bf16"} ? 0x1p-4 : 0x1p-7)
        << precision;
  }
}

TEST_F(MixedPrecision, TrainsLikePyTorchsAutocastWhateverTheLayout) {
  const Numbers alone = losses_of(bf16_ + " --steps 6 --devices cpu --save alone.onnx");
  EXPECT_LT(largest_gap(alone, answer("bf16")), 3e-3);
  EXPECT_NE(alone, losses_of("train language.onnx --steps 6 --devices cpu" + job_));
  for (const char* layout : {"cpu,cpu --schedule 1f1b --recompute all", "cpu,cpu,cpu --schedule zb-v",
                             "cpu,cpu --check-finite --dump MatMul --eval-data language.npz"}) {
    EXPECT_EQ(losses_of(bf16_ + " --steps 6 --save other.onnx --devices " + layout), alone) << layout;
    EXPECT_TRUE(contents_of("other.onnx") == contents_of("alone.onnx")) << layout;
  }
}

TEST_F(MixedPrecision, TrainsAFloat16ModelInBf16AndSavesItAsItWas) {
  const std::string line = "train language16.onnx --devices cpu,cpu" + job_;
  const Numbers losses = losses_of(line + " --steps 6");
  EXPECT_LT(largest_gap(losses, answer("float16_in_bf16")), 3e-3);
  reported(line + " --steps 4 --save trained.onnx");
  EXPECT_NEAR(losses_of("train trained.onnx --steps 1" + job_).front(), losses[4], 3e-3);
  reported("run trained.onnx" + serve_);
  EXPECT_EQ(tensor_in("out.npz", "output").element(), ElementType::float16);
}

TEST_F(MixedPrecision, KeepsUpdatesThatAreTooSmallForSixteenBits) {
  const std::string line =
      "train language16.onnx --data language.npz --batch-size 20 --devices cpu --lr 2e-5";
  const Numbers losses = losses_of(line + " --steps 200 --quiet");
  EXPECT_LT(losses.back(), losses.front() - 0.01);
}

TEST_F(MixedPrecision, CheckpointsAndPlansRememberIt) {
  const Numbers unbroken = losses_of(bf16_ + " --steps 4 --devices cpu,cpu --save-plan plan.json");
  EXPECT_EQ(losses_of("train language.onnx --steps 4 --plan plan.json" + job_), unbroken);
  expect_exit(2, "train language.onnx --plan plan.json --precision fp32" + job_, "for the precision bf16");

  reported(bf16_ + " --steps 2 --devices cpu --checkpoint kept");
  EXPECT_EQ(losses_of("train language.onnx --steps 4 --devices cpu,cpu --checkpoint kept --resume" + job_),
            Numbers(unbroken.begin() + 2, unbroken.end()));
}

TEST_F(MixedPrecision, RefusesWhatCannotWork) {
  expect_exit(2, "run language.onnx --precision fp8" + serve_, "model, fp32, tf32, bf16 or fp16");
}

}  // namespace
}  // namespace troupe::cli
