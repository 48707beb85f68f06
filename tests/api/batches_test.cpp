// What a Trainer refuses, and that it goes on afterwards.

#include <cmath>

#include "api/support.h"

namespace troupe::test {
namespace {

Model model_in(const OnnxFile& file, const TemporaryFolder& folder) {
  return Model{}.add({"net"}, file.save(folder / "model.onnx"));
}

Tensors text_batch(std::uint64_t seed) {
  return {{"input_ids", random_integers({4, 6}, seed, 32)},
          {"labels", random_integers({4, 6}, seed + 100, 32)}};
}

TEST(BadBatches, WithAnIndexOutOfRangeChangeNothing) {
  const TemporaryFolder folder;
  const Model model = model_in(tiny_gpt({.layers = 1}), folder);
  Trainer spared{model, on_hosts(2, 2)};
  Trainer trainer{model, on_hosts(2, 2)};
  for (std::uint64_t step = 0; const std::string name : {"input_ids", "labels", "input_ids"}) {
    const Tensors bad = text_batch(9);
    bad.at(name).values<std::int64_t>()[2 * 6 + 1] = 32;
    EXPECT_REFUSAL("row 2 of \"" + name + "\", the index 32 is out of range", trainer.step(bad));
    const Tensors good = text_batch(step++);
    EXPECT_EQ(trainer.step(good), spared.step(good));
  }
}

TEST(BadBatches, WithANanEndARunThatCanGoOn) {
  const TemporaryFolder folder;
  const Model model = model_in(tiny_mlp(), folder);
  const auto batch = [](std::int64_t step) {
    return Tensors{{"x", random_floats({4, 8}, step)}, {"labels", random_floats({4, 4}, step)}};
  };
  Trainer trainer{model, on_hosts(2, 2)};
  EXPECT_REFUSAL("row 3 of \"x\" has a NaN", trainer.run([&](std::int64_t step) {
    Tensors data = batch(step);
    if (step == 2) data.at("x").values<float>().back() = NAN;
    return std::optional{data};
  }));
  Trainer spared{model, on_hosts(2, 2)};
  for (const int step : {0, 1}) spared.step(batch(step));
  EXPECT_EQ(trainer.step(batch(2)), spared.step(batch(2)));
}

TEST(BadBatches, WithUnshiftedLabelsNeedAWord) {
  const TemporaryFolder folder;
  const Model model = model_in(tiny_gpt({.layers = 1}), folder);
  Tensors batch = text_batch(1);
  batch["labels"] = batch["input_ids"];
  Trainer trainer{model, on_hosts(1)};
  trainer.prepare(batch);
  EXPECT_REFUSAL("the labels equal the input \"input_ids\"", trainer.step(batch));
  EXPECT_NE(Trainer(model, on_hosts(1), {.shift_labels = true}).step(batch),
            Trainer(model, on_hosts(1), {.allow_unshifted_labels = true}).step(batch));
}

TEST(BadBatches, WithFloatLabelsOfZeroAndOneNeedALoss) {
  const TemporaryFolder folder;
  const Model model = model_in(tiny_mlp({8, 1}), folder);
  const auto labelled = [](float first, float second) {
    return Tensors{{"x", random_floats({2, 8}, 1)}, {"labels", Tensor::of<float>({2}, {first, second})}};
  };
  Trainer trainer{model, on_hosts(1)};
  EXPECT_REFUSAL("all 0 or 1", trainer.step(labelled(0, 1)));
  trainer.step(labelled(0, 0));
  EXPECT_REFUSAL("all 0 or 1", trainer.step(labelled(1, 0)));
  trainer.step(labelled(1, 0.5));
  EXPECT_NO_THROW(trainer.step(labelled(1, 0)));
  EXPECT_NO_THROW(
      Trainer(model, on_hosts(1), {.loss = TrainingOptions::Loss::mean_squared_error}).step(labelled(0, 1)));
}

TEST(Outputs, DoNotReplaceTheModelsFiles) {
  const TemporaryFolder folder;
  OnnxFile file = tiny_mlp();
  file.data_file = "weights.bin";
  const Model model = model_in(file, folder);
  for (const char* name : {"model.onnx", "weights.bin"}) {
    PipelineOptions options = on_hosts(1);
    options.observation.trace = folder / name;
    EXPECT_REFUSAL("would replace", Pipeline(folder / "model.onnx", options));
    EXPECT_REFUSAL("would replace", Pipeline(model, options));
    EXPECT_REFUSAL("would replace", Trainer(model, options));
  }
  EXPECT_REFUSAL("would replace", model.save(folder / "weights.bin"));
  EXPECT_NO_THROW(model.save(folder / "model.onnx"));
}

}  // namespace
}  // namespace troupe::test
