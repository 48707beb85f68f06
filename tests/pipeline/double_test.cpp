#ifdef TROUPE_CUDA_DOUBLE

#include "cuda_double/control.h"
#include "pipeline/layouts.h"
#include "support/throws.h"

namespace troupe::pipeline {
namespace {

using cuda_double::Call;
using cuda_double::Gpus;

constexpr std::array gpu_lists{"cuda:0,cuda:1", "cuda:0,cuda:1,cuda:2,cuda:3", "cuda:0,cuda:0", "cpu,cuda:0",
                               "cuda:1,cpu,cuda:0,cuda:1"};

TEST(OnTheDouble, ServingAgreesWithTheHost) {
  for (std::uint64_t seed = 0; seed < seed_count(10); ++seed) {
    const Gpus gpus{{.count = 4, .seed = seed}};
    expect_serving_agrees(seed, gpu_lists[seed % gpu_lists.size()], actors::threads(), 1e-4);
  }
}

TEST(OnTheDouble, TrainingAgreesWithTheHost) {
  for (std::uint64_t seed = 0; seed < seed_count(20); ++seed) {
    const Gpus gpus{{.count = 4, .seed = seed}};
    ShuffledRuntime shuffled{seed};
    expect_training_agrees(seed, gpu_lists[(seed + seed / 10) % gpu_lists.size()],
                           seed % 3 == 0 ? shuffled.get() : actors::threads(), 1e-4);
  }
}

/// Fails the first, a middle and the last of each kind of call that `job` makes. Gives the kinds that it
/// made. A lack of memory ends the job, and after any other failure it goes on without that GPU.
std::set<Call> fail_each_call(const std::function<Tensors()>& job) {
  std::map<Call, int> counts;
  Tensors expected;
  {
    const Gpus gpus;
    expected = job();
    for (const Call call : {Call::allocate, Call::pin, Call::copy, Call::kernel, Call::matmul,
                            Call::convolution, Call::join, Call::transfer}) {
      if (gpus.count(call) > 0) counts[call] = gpus.count(call);
    }
  }
  std::set<Call> kinds;
  for (const auto& [call, count] : counts) {
    kinds.insert(call);
    for (const int nth : std::set{1, (count + 1) / 2, count}) {
      SCOPED_TRACE(fmt::format("call {} of {} of kind {}", nth, count, static_cast<int>(call)));
      Gpus gpus{{.seed = static_cast<std::uint64_t>(nth)}};
      gpus.fail(call, nth);
      if (call == Call::allocate || call == Call::pin) {
        EXPECT_THROW(job(), Error);
      } else {
        EXPECT_LE(difference(job(), expected), 1e-4);
      }
    }
  }
  return kinds;
}

TEST(OnTheDouble, TrainingOutlastsAFailureOfAnyCallAndLeaksNothing) {
  const SharedModel model = graph::random_model(1);
  const Tensors data = graph::random_batch(1, 10);
  const auto job = [&] { return train(model, data, short_config("cuda:0@64MiB,cuda:1@64MiB")); };
  EXPECT_GE(fail_each_call(job).size(), 7);
}

TEST(OnTheDouble, GpusThatCannotBeJoinedWhileTheirMemoryIsMeasuredStartNoJob) {
  Gpus gpus;
  gpus.fail(Call::join, 1);
  EXPECT_ERROR("NCCL could not",
               train(graph::random_model(1), graph::random_batch(1, 10), short_config("cuda:0,cuda:1")));
}

TEST(OnTheDouble, ServingOutlastsAFailureOfAnyCallAndLeaksNothing) {
  using Scope = graph::FormulaModel::Scope;
  std::mt19937_64 random{1};
  const auto model = std::make_shared<graph::FormulaModel>();
  model->add_input("x", {ElementType::float32, {4, 6, 6}});
  model->add_parameter("filter", graph::random_tensor({ElementType::float32, {4, 4, 3, 3}}, random));
  model->add_parameter("matrix", graph::random_tensor({ElementType::float32, {4, 4}}, random));
  model->add_node("a", [](const Scope& in) {
    return graph::convolve({.window = {{3, 3}, {1, 1}, {1, 1}, {0, 0}}}, {in["x"], in["filter"]},
                           {in.rows, 4, 4, 4});
  });
  model->add_node("b", [](const Scope& in) { return matmul(in["a"], in["matrix"]); });
  model->add_node("c", [](const Scope& in) { return in["b"] * in["a"]; });
  model->add_node("d", [](const Scope& in) { return sum(in["c"], {1}); });
  model->outputs = {"d"};
  const Tensors inputs{{"x", graph::random_tensor({ElementType::float32, {4, 4, 6, 6}}, random)}};
  const auto serve = [&] {
    Server server{model,
                  {.devices = devices_named("cuda:0@64MiB,cuda:1@64MiB,cpu,cuda:1@64MiB"),
                   .micro_batches = 2,
                   .cuts = {"b", "c", "d"}}};
    return submit(server, inputs).get();
  };
  EXPECT_EQ(fail_each_call(serve).size(), 8);
}

TEST(OnTheDouble, TokenIdsAndLabelsOutOfRangeAreRefused) {
  const SharedModel model = graph::random_model(1);
  for (const char* name : {"tokens", "labels"}) {
    const Gpus gpus;
    const Tensors data = graph::random_batch(1, 10);
    data.at(name).values<std::int64_t>().back() = 123456;
    EXPECT_REFUSAL("the index 123456 is out of range", train(model, data, short_config("cuda:0,cuda:1")))
        << name;
  }
}

}  // namespace
}  // namespace troupe::pipeline

#endif
