// Custom stages and tensors on the CUDA test double.

#include <cuda_runtime_api.h>

#include "api/support.h"
#include "cuda_double/control.h"
#include "memory/backend.h"
#include "memory/cuda/gpus.h"

namespace troupe::test {
namespace {

TEST(OnGpus, AStageEnqueuesOnItsStreamAndTensorsStayTheCallers) {
  const auto enqueue_copy = [](StageCall& call) {
    EXPECT_EQ(to_string(call.inputs[0]), "float32[2, 1] on cuda:1");
    EXPECT_EQ(cudaMemcpyAsync(call.outputs[0].bytes().data(), call.inputs[0].bytes().data(),
                              call.inputs[0].bytes().size(), cudaMemcpyDefault,
                              static_cast<cudaStream_t>(call.stream)),
              cudaSuccess);
  };
  Model model = model_of_width(1);
  model.add({"before", {"x"}, {"h"}, 0}, [](const Expression& x) { return x + 1; });
  model.add({"own", {"h"}, {"g"}, 1}, make_stage(enqueue_copy));
  model.add({"after", {"g"}, {"y"}}, [](const Expression& x) { return x * 10; });

  for (const std::uint64_t seed : {0, 1, 2, 3}) {
    const cuda_double::Gpus gpus{{.seed = seed}};
    const Device gpu{DeviceKind::cuda, 0};
    const auto backend = memory::open_backend(gpu);
    const memory::Allocation x = backend->allocate(Bytes{8});
    const memory::Allocation y = backend->allocate(Bytes{8});
    const auto stream = backend->make_stream("the caller's");
    const auto wrap = [&](const memory::Allocation& data) {
      return Tensor::borrow({ElementType::float32, {2, 1}}, data.get(), gpu,
                            memory::cuda::native_handle(*stream));
    };
    Pipeline pipeline{model, {.devices = parse_devices("cuda:0@64MiB,cuda:1@64MiB")}};
    pipeline.prepare(column({0, 0}));

    column({1, 2}).at("x").copy_to(wrap(x));
    stream->fill_zero(x.get(), sizeof(float));  // It is still pending when the request comes.
    const Tensor result = pipeline.submit({{"x", wrap(x)}}, {.outputs = {{"y", wrap(y)}}}).get().at("y");
    EXPECT_EQ(result.bytes().data(), y.get());
    EXPECT_THAT(floats_of(result.to_host()), testing::ElementsAre(10, 30));
  }
}

TEST(OnGpus, AFailedGpuIsALostDevice) {
  cuda_double::Gpus gpus;
  Pipeline pipeline{model_of_width(1).add({"step", {"x"}, {"y"}}, [](const Expression& x) { return x + 1; }),
                    {.devices = parse_devices("cuda:0@64MiB")}};
  EXPECT_THAT(y_for(pipeline, column({1})), testing::ElementsAre(2));
  gpus.fail(cuda_double::Call::kernel, 1);
  EXPECT_THROW(y_for(pipeline, column({1})), DeviceLost);
  EXPECT_THROW(y_for(pipeline, column({1})), DeviceLost);
}

TEST(OnGpus, ATrainerTakesItsStepsAgainAfterALostGpuUntilNoneIsLeft) {
  const TemporaryFolder folder;
  const Model model{tiny_mlp().save(folder / "mlp.onnx")};
  cuda_double::Gpus gpus{{.count = 3}};
  Trainer unbroken{model, on_hosts(1, 2)};
  Trainer trainer{model, {.devices = parse_devices("cuda:0-2@64MiB"), .micro_batches = 2}};
  for (int step = 0; step < 6; ++step) {
    if (step == 2 || step == 4) gpus.fail(cuda_double::Call::kernel, 5);
    const Tensors batch{{"x", random_floats({4 + step % 2, 8}, step)},
                        {"labels", random_integers({4 + step % 2}, step, 4)}};
    EXPECT_NEAR(trainer.step(batch), unbroken.step(batch), 1e-5);
  }
  EXPECT_THAT(trainer.report(), testing::ContainsRegex("device_lost.*\"cuda:.*device_lost"));
  gpus.fail(cuda_double::Call::kernel, 5);
  EXPECT_THROW(trainer.step({{"x", random_floats({4, 8}, 1)}, {"labels", random_integers({4}, 1, 4)}}),
               DeviceLost);
}

TEST(OnGpus, AStageIsReplayedOnlyIfItPermits) {
  constexpr int requests = 60;
  for (const bool capturable : {false, true}) {
    int calls = 0;
    const auto enqueue_copy = [&](StageCall& call) {
      ++calls;
      cudaMemcpyAsync(call.outputs[0].bytes().data(), call.inputs[0].bytes().data(), sizeof(float),
                      cudaMemcpyDefault, static_cast<cudaStream_t>(call.stream));
    };
    Model model = model_of_width(1);
    model.add({"own", {"x"}, {"h"}}, make_stage(enqueue_copy, {.capturable = capturable}));
    model.add({"after", {"h"}, {"y"}}, [](const Expression& x) { return x * 10; });
    const cuda_double::Gpus gpus;
    Pipeline pipeline{model, {.devices = parse_devices("cuda:0@64MiB")}};
    for (int number = 0; number < requests; ++number)
      EXPECT_THAT(y_for(pipeline, column({static_cast<float>(number)})), testing::ElementsAre(10 * number));
    EXPECT_EQ(calls < requests, capturable);
  }
}

TEST(OnGpus, TheReportCountsEveryCallByWhoTookIt) {
  const Model model = model_of_width(2).add({"linear", {"x"}, {"y"}}, [](const Expression& x) {
    return matmul(x, nn::parameter("w", Tensor::of<float>({2, 2}, {1, 2, 3, 4})));
  });
  for (const bool libraries_decline : {false, true}) {
    const cuda_double::Gpus gpus{{.libraries_decline = libraries_decline}};
    Trainer trainer{model,
                    {.devices = parse_devices("cuda:0"), .micro_batches = 1},
                    {.loss = TrainingOptions::Loss::mean_squared_error}};
    const Tensor rows = Tensor::of<float>({2, 2}, {1, 0, 0, 1});
    // The later steps replay graphs. Each has a product forwards, and one for the weight.
    for (int step = 0; step < 5; ++step) trainer.step({{"x", rows}, {"labels", rows}});
    std::string report = trainer.report();
    std::erase_if(report, [](char letter) { return letter == ' ' || letter == '\n'; });
    EXPECT_THAT(report, testing::HasSubstr(libraries_decline ? R"("products":{"vendor":0,"plain":10})"
                                                             : R"("products":{"vendor":10,"plain":0})"));
    EXPECT_THAT(report, testing::HasSubstr(R"("attention":{"vendor":0,"plain":0})"));
    EXPECT_EQ(gpus.count(cuda_double::Call::matmul), libraries_decline ? 0 : 10);
  }
}

}  // namespace
}  // namespace troupe::test
