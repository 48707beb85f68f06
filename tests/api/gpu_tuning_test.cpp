// Fine-tuning on the CUDA test double, against the host. tests/python holds the host to PyTorch and PEFT.

#include "api/support.h"
#include "cuda_double/control.h"

namespace troupe::test {
namespace {

struct Tuning {
  TinyGpt sizes;
  Shape batch;
  OnnxOptions onnx;
  Precision precision = Precision::model;
  TrainingOptions training;

  /// With the report.
  std::pair<std::vector<double>, std::string> losses_on(const std::string& devices) const {
    const TemporaryFolder folder;
    TrainingOptions options = training;
    options.labels = "input_ids";
    options.shift_labels = true;
    Trainer trainer{
        Model{tiny_gpt(sizes).save(folder / "gpt.onnx"), onnx},
        {.devices = parse_devices(devices), .micro_batches = 1, .precision = precision, .threads = 1},
        options};
    std::vector<double> losses(4);
    for (double& loss : losses)
      loss = trainer.step({{"input_ids", random_integers(batch, 1, sizes.vocabulary)}});
    return {losses, trainer.report()};
  }

  /// Gives the GPUs' report.
  std::string expect_gpus_to_agree(double tolerance) const {
    const std::vector<double> expected = losses_on("cpu").first;
    EXPECT_LT(expected.back(), expected.front() - 4 * tolerance);
    const cuda_double::Gpus gpus;
    const auto [losses, report] = losses_on("cuda:0@64MiB,cuda:1@64MiB");
    EXPECT_THAT(losses, testing::Pointwise(testing::DoubleNear(tolerance), expected));
    return report;
  }
};

TEST(TuningOnGpus, AdaptersOnPackedWeights) {
  for (const auto& [precision, tolerance] : {std::pair{Precision::model, 1e-4}, {Precision::bf16, 0.03}}) {
    Tuning{{.width = 32},
           {4, 9},
           {.lora = {.rank = 4}, .quantize = Quantization::int4},
           precision,
           {.learning_rate = 0.02}}
        .expect_gpus_to_agree(tolerance);
  }
}

TEST(TuningOnGpus, LogitsInChunksWithATiedTableAndGroups) {
  const TrainingOptions training{.optimizer = TrainingOptions::Optimizer::nesterov,
                                 .learning_rate = 0.1,
                                 .momentum = 0.5,
                                 .groups = {{.patterns = {"wte"}, .learning_rate = 1}}};
  Tuning{{.layers = 1, .width = 8, .vocabulary = 8000}, {17, 16}, {}, Precision::model, training}
      .expect_gpus_to_agree(1e-4);
}

TEST(TuningOnGpus, Float16SkipsTheStepsThatOverflow) {
  // With one unlikely label, the first gradient is the whole scale, which float16 cannot hold.
  const Tuning tuning{
      {.layers = 1, .width = 8, .vocabulary = 30000}, {1, 2}, {}, Precision::fp16, {.learning_rate = 0.05}};
  EXPECT_THAT(tuning.expect_gpus_to_agree(0.02), testing::ContainsRegex("\"skipped_steps\": [12]"));
}

}  // namespace
}  // namespace troupe::test
