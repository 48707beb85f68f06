// Requests and batches whose shapes vary.

#include <thread>

#include "api/support.h"

namespace troupe::test {
namespace {

class VaryingShapes : public testing::Test {
 protected:
  static Tensors text(const Shape& shape, std::uint64_t seed) {
    return {{"input_ids", random_integers(shape, seed, 32)},
            {"labels", random_integers(shape, seed + 100, 32)}};
  }

  std::vector<double> losses_of(Trainer& trainer, std::int64_t end) const {
    std::vector<double> losses;
    trainer.run(
        [&](std::int64_t step) {
          return step < end ? std::optional{text(shapes[step], step)} : std::nullopt;
        },
        [&](std::int64_t /*step*/, double loss) { losses.push_back(loss); });
    return losses;
  }

  const std::vector<Shape> shapes{{8, 6}, {8, 9}, {3, 9}, {1, 4}, {8, 6}, {13, 16}, {3, 9}, {8, 2}};
  TemporaryFolder folder;
  Model model{tiny_gpt().save(folder / "model.onnx")};
};

TEST_F(VaryingShapes, EachStepIsThatOfATrainerMadeForItsBatch) {
  const TrainingOptions sgd{.optimizer = TrainingOptions::Optimizer::sgd, .learning_rate = 0.5};
  Trainer trainer{model, on_hosts(2, 4), sgd};
  Model expected = model;
  for (std::uint64_t step = 0; const Shape& shape : shapes) {
    const Tensors batch = text(shape, step++);
    Trainer fresh{expected, on_hosts(1, 1), sgd};
    EXPECT_NEAR(trainer.step(batch), fresh.step(batch), 2e-5) << to_string(shape);
    expected = fresh.model();
  }
  EXPECT_THAT(floats_of(trainer.model().weight("wte")), is_close_to(floats_of(expected.weight("wte"))));
}

TEST_F(VaryingShapes, AnyScheduleResumingAndRebalancingKeepEveryBit) {
  Trainer alone{model, on_hosts(1, 4)};
  const std::vector<double> expected = losses_of(alone, 8);
  for (const char* schedule : {"1f1b", "zb-v", "interleaved", "dualpipe-v"}) {
    const TrainingOptions training{.schedule = schedule,
                                   .checkpoints = {.folder = folder / schedule, .resume = true}};
    std::vector<double> losses;
    {
      Trainer trainer{model, on_hosts(2, 4), training};
      losses = losses_of(trainer, 3);
    }
    Trainer trainer{model, on_hosts(1), training};  // Its first batch has one row.
    for (const double loss : losses_of(trainer, 5)) losses.push_back(loss);
    trainer.set_devices(on_hosts(2).devices);
    for (const double loss : losses_of(trainer, 8)) losses.push_back(loss);
    EXPECT_EQ(losses, expected) << schedule;
  }
}

TEST_F(VaryingShapes, ABatchThatDoesNotFitChangesNothing) {
  const Bytes needed =
      make_plan(model, {.tensors = text({8, 6}, 0)}, on_hosts(1, 2), {}).devices.at(0).needed;
  Trainer spared{model, on_hosts(1, 2)};
  Trainer trainer{model, {.devices = {{.capacity = needed, .threads = 1}}, .micro_batches = 2}};
  for (const std::uint64_t step : {0, 1}) {
    EXPECT_EQ(trainer.step(text({8, 6}, step)), spared.step(text({8, 6}, step)));
    EXPECT_THROW(trainer.step(text({512, 16}, 0)), DoesNotFit);
  }
}

TEST_F(VaryingShapes, TrimmingCutsEachBatchToItsLongestRow) {
  Model masked;
  masked.input("ids", ElementType::int64, {any_size, any_size})
      .input("mask", ElementType::float32, {any_size, any_size});
  masked.add({"score", {"ids", "mask"}, {"y"}}, [](const Expression& ids, const Expression& mask) {
    return reshape(embedding("score", ids, 32, 1), {0, 0}) * mask;
  });
  const std::vector<float> mask{1, 1, 0, 0, 0, 1, 1, 1, 0, 0, 1, 1, 1, 1, 0, 0, 1, 0, 0, 0};
  const Tensors data{{"ids", random_integers({4, 5}, 1, 32)},
                     {"mask", Tensor::of({4, 5}, mask)},
                     {"labels", random_floats({4, 5}, 2)}};
  const auto cut = [&](std::int64_t first_row, std::int64_t length) {
    Tensors batch;
    for (const auto& [name, tensor] : data) {
      const Tensor& part = batch[name] = Tensor{{tensor.element(), {2, length}}};
      for (const std::int64_t row : {0, 1}) {
        const std::span<std::byte> kept = part.rows(row, 1).bytes();
        std::copy_n(tensor.rows(first_row + row, 1).bytes().begin(), kept.size(), kept.begin());
      }
    }
    return batch;
  };
  Trainer by_hand{masked, on_hosts(1, 1)};
  const std::vector<double> expected{by_hand.step(cut(0, 3)), by_hand.step(cut(2, 4))};
  Trainer trainer{masked, on_hosts(1, 1), {.batch_size = 2, .shuffle = false, .trim = "mask"}};
  EXPECT_EQ(trainer.fit({.tensors = data}).losses, expected);

  EXPECT_REFUSAL("\"masks\" is none", Trainer(masked, on_hosts(1), {.trim = "masks"}).fit({.tensors = data}));
  EXPECT_REFUSAL("has only 0 and 1", Trainer(masked, on_hosts(1), {.trim = "ids"}).fit({.tensors = data}));
}

TEST_F(VaryingShapes, ManyCallersWithManyShapesGetWhatEachWouldAlone) {
  Pipeline pipeline{model, on_hosts(2, 1)};
  std::vector<std::jthread> callers;
  for (const std::uint64_t seed : {0, 1, 2, 3}) {
    callers.emplace_back([&, seed] {
      Pipeline alone{model, on_hosts(1, 1)};
      for (std::int64_t index = 0; index < 24; ++index) {
        const Tensors request =
            text({1 + index % 3, 1 + (index * 7 + static_cast<std::int64_t>(seed) * 4) % 16}, seed);
        EXPECT_EQ(floats_of(pipeline.submit(request).get().at("logits")),
                  floats_of(alone.submit(request).get().at("logits")));
      }
    });
  }
  callers.clear();
  EXPECT_THROW(pipeline.submit(text({1, 17}, 0)).get(), Refusal);  // Beyond its positions.
}

}  // namespace
}  // namespace troupe::test
