#include <condition_variable>
#include <latch>

#include "graph/opaque.h"
#include "pipeline/layouts.h"
#include "support/throws.h"

namespace troupe::pipeline {
namespace {

using graph::FormulaModel;
using Scope = FormulaModel::Scope;

/// Holds the thread that reads it until it is opened.
class Gate {
 public:
  io::StoredTensor guarding(const Tensor& tensor) {
    io::StoredTensor stored = io::stored(tensor);
    stored.read = [this, read = stored.read](std::size_t offset, std::span<std::byte> part) {
      opened_.wait();
      read(offset, part);
    };
    return stored;
  }

  void open() { opened_.count_down(); }

 private:
  std::latch opened_{1};
};

/// A request that stays under way until the gate opens.
std::future<void> submit_behind(Gate& gate, Server& server, const Tensors& inputs) {
  const auto promise = std::make_shared<std::promise<void>>();
  std::future<void> future = promise->get_future();
  Request request{.inputs = stored_all(inputs),
                  .open_outputs =
                      [](const io::TensorTypes& types) {
                        OutputSinks sinks;
                        for (const auto& [name, type] : types)
                          sinks[name] = [](auto /*offset*/, auto /*part*/) {};
                        return sinks;
                      },
                  .done =
                      [=](const std::exception_ptr& error) {
                        error ? promise->set_exception(error) : promise->set_value();
                      }};
  request.inputs[inputs.rbegin()->first] = gate.guarding(inputs.rbegin()->second);
  server.submit(std::move(request));
  return future;
}

/// Holds those who come until all have, or until it is clear that some cannot.
class Meeting {
 public:
  explicit Meeting(int count) : absent_(count) {}

  void attend() {
    std::unique_lock lock{mutex_};
    --absent_;
    changed_.notify_all();
    EXPECT_TRUE(changed_.wait_for(lock, std::chrono::seconds{20}, [&] { return absent_ == 0; }));
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  int absent_;
};

/// Adds its inputs, which are single floats, and attends a meeting at one of its launches.
class Attendant final : public kernels::Routine {
 public:
  Attendant(Meeting& meeting, int launch) : meeting_(meeting), launches_left_(launch) {
    results = {{ElementType::float32, {1, 1}}};
  }

  std::shared_ptr<void> settle(const kernels::LaunchTarget& /*target*/) const override { return nullptr; }
  std::shared_ptr<const Routine> backward() const override { return nullptr; }

  void launch(const kernels::LaunchTarget& /*target*/, const kernels::Arguments& arguments) const override {
    if (launches_left_-- == 0) meeting_.attend();
    float sum = 0;
    for (const std::byte* input : arguments.inputs) sum += *reinterpret_cast<const float*>(input);
    *reinterpret_cast<float*>(arguments.output) = sum;
  }

 private:
  Meeting& meeting_;
  mutable int launches_left_;
};

/// Each stage adds the value named `shared`, if there is one, to that of the stage before. There must be a
/// moment when each works on another request, the first stage on the last, although requests come one by one.
void expect_all_stages_work_at_once(int stage_count, const std::string& shared, int request_count) {
  SCOPED_TRACE(fmt::format("{} stages that share '{}'", stage_count, shared));
  Meeting meeting{stage_count};
  const auto model = std::make_shared<FormulaModel>();
  model->add_input("x", {ElementType::float32, {1}});
  PipelineOptions options{.micro_batches = 1};
  for (int stage = 0; stage < stage_count; ++stage) {
    const std::string previous = stage == 0 ? "x" : model->nodes.back().name;
    const auto attendant = std::make_shared<Attendant>(meeting, request_count - stage);
    model->add_node(fmt::format("stage{}", stage), [=](const Scope& in) {
      std::vector inputs{in[previous]};
      if (stage > 0 && !shared.empty()) inputs.push_back(in[shared]);
      return graph::invoke(in.builder, attendant, inputs).front();
    });
    options.devices.push_back({.threads = 1});
    if (stage > 0) options.cuts.push_back(model->nodes.back().name);
  }
  model->outputs = {model->nodes.back().name};

  Gate gate;
  Server server{model, options};
  const Tensors inputs{{"x", Tensor::of<float>({1, 1}, {1})}};
  submit(server, inputs).get();  // Or else the requests would queue up while it loads.
  std::future<void> first = submit_behind(gate, server, inputs);
  std::vector<std::future<Tensors>> answers(request_count - 1);
  for (std::future<Tensors>& answer : answers) answer = submit(server, inputs);
  gate.open();
  first.get();
  for (std::future<Tensors>& answer : answers)
    EXPECT_EQ(answer.get().begin()->second.values<float>()[0], shared.empty() ? 1 : stage_count);
}

TEST(Serving, RequestsOfOneMicroBatchKeepAllStagesBusy) {
  expect_all_stages_work_at_once(2, "x", 2);
  expect_all_stages_work_at_once(4, "", 4);
  expect_all_stages_work_at_once(4, "x", 6);
  expect_all_stages_work_at_once(4, "stage0", 6);
}

TEST(Serving, LayoutsAgreeBitForBit) {
  constexpr std::array lists{"cpu,cpu", "cpu,cpu,cpu", "cpu,cpu,cpu,cpu,cpu"};
  for (std::uint64_t seed = 0; seed < seed_count(18); ++seed) {
    ShuffledRuntime shuffled{seed};
    expect_serving_agrees(seed, lists[seed % 3], seed % 2 == 0 ? shuffled.get() : actors::threads(), 0);
  }
}

TEST(Serving, JoinsOutputsOfEveryKind) {
  const auto model = std::make_shared<FormulaModel>();
  model->add_input("x", {ElementType::float32, {3}});
  model->add_input("nothing", {ElementType::float32, {0}});
  model->add_whole_input("scale", {ElementType::float32, {}});
  model->add_parameter("weight", Tensor::of<float>({3}, {1, 2, 3}));
  model->add_node("scaled", [](const Scope& in) { return in["x"] * in["scale"]; });
  model->add_node("rows_last", [](const Scope& in) { return transpose(in["scaled"], {1, 0}); });
  model->add_node("no_rows", [](const Scope& in) { return in["weight"] * in["scale"]; });
  model->add_node("empty", [](const Scope& in) { return exp(in["nothing"]); });
  model->add_node("skips",
                  [](const Scope& in) { return graph::concat({in["empty"], in["scaled"], in["x"]}, 1); });
  model->add_node("same", [](const Scope& in) { return in["x"]; });
  model->outputs = {"rows_last", "no_rows", "empty", "skips", "same"};

  std::mt19937_64 random{1};
  Server server{model,
                {.devices = devices_named("cpu,cpu,cpu"), .micro_batches = 3, .cuts = {"no_rows", "skips"}}};
  for (const std::int64_t rows : {7, 2, 1, 0}) {
    const Tensors inputs{{"x", graph::random_tensor({ElementType::float32, {rows, 3}}, random)},
                         {"nothing", Tensor{{ElementType::float32, {rows, 0}}}},
                         {"scale", Tensor::of<float>({}, {2})}};
    EXPECT_EQ(difference(submit(server, inputs).get(), interpret(*model, inputs)), 0) << rows << " rows";
  }
}

TEST(Serving, NeverSplitsAModelThatMixesRows) {
  const auto model = std::make_shared<FormulaModel>();
  model->add_input("x", {ElementType::float32, {4096}});
  model->add_node("doubled", [](const Scope& in) { return in["x"] * 2; });
  model->add_node("centred", [](const Scope& in) { return in["doubled"] - mean(in["doubled"], {0}); });
  model->outputs = {"centred"};
  std::mt19937_64 random{1};
  const Tensors inputs{{"x", graph::random_tensor({ElementType::float32, {64, 4096}}, random)}};

  Server automatic{model, {.devices = devices_named("cpu,cpu")}};
  EXPECT_LE(difference(submit(automatic, inputs).get(), interpret(*model, inputs)), 1e-6);
  Server told{model, {.devices = devices_named("cpu,cpu"), .micro_batches = 2}};
  EXPECT_REFUSAL("because node \"centred\"", submit(told, inputs));
}

TEST(Serving, ABadRequestFailsAlone) {
  const SharedModel model = graph::random_model(1);
  Server server{model, {.devices = devices_named("cpu,cpu"), .micro_batches = 3}};
  const Tensors good = graph::random_batch(1, 6);
  const Tensors bad = graph::random_batch(2, 6);
  bad.at("tokens").values<std::int64_t>().back() = 123456;
  for (int round = 0; round < 4; ++round) {
    auto failing = submit(server, bad);
    auto following = submit(server, good);
    EXPECT_REFUSAL("the index 123456 is out of range", failing.get());
    EXPECT_LE(difference(following.get(), interpret(*model, good)), 1e-4);
  }
}

TEST(Serving, CancelsOneRequestAndServesTheNext) {
  const SharedModel model = graph::random_model(2);
  const Tensors inputs = graph::random_batch(1, 8);
  Gate gate;
  Server server{model, {.devices = devices_named("cpu,cpu"), .micro_batches = 2}};
  auto first = submit_behind(gate, server, inputs);
  std::stop_source stop;
  auto cancelled = submit(server, inputs, stop.get_token());
  auto last = submit(server, inputs);
  stop.request_stop();
  gate.open();
  EXPECT_NO_THROW(first.get());
  EXPECT_THROW(cancelled.get(), Cancelled);
  EXPECT_LE(difference(last.get(), interpret(*model, inputs)), 1e-4);
}

TEST(Serving, ShuttingDownEndsEveryRequest) {
  const SharedModel model = graph::random_model(3);
  const Tensors inputs = graph::random_batch(1, 8);
  std::vector<std::future<Tensors>> futures(50);
  {
    Server server{model, {.devices = devices_named("cpu,cpu,cpu"), .micro_batches = 4}};
    for (auto& future : futures) future = submit(server, inputs);
  }
  for (auto& future : futures) {
    ASSERT_EQ(future.wait_for(std::chrono::seconds{0}), std::future_status::ready);
    try {
      EXPECT_LE(difference(future.get(), interpret(*model, inputs)), 1e-4);
    } catch (const Cancelled& error) {
      EXPECT_STREQ(error.what(), "the pipeline was shut down");
    }
  }
}

TEST(Serving, AStallFailsThePipelineAndSaysWhoWaits) {
  const SharedModel model = graph::random_model(4);
  const Tensors inputs = graph::random_batch(1, 2);
  Gate gate;
  Server server{
      model,
      {.devices = devices_named("cpu,cpu"), .micro_batches = 1, .timeout = std::chrono::milliseconds{400}}};
  EXPECT_ERROR("cpu 0: waiting to finish 0F0 and receive caller>0 #0",
               submit_behind(gate, server, inputs).get());
  gate.open();
  EXPECT_ERROR("the pipeline has stalled", submit(server, inputs).get());
}

TEST(Serving, StaysWithinItsPlanAndItsDeclaredShapes) {
  const SharedModel model = graph::random_model(5);
  const Tensors largest = graph::random_batch(1, 16);
  PipelineOptions options{.devices = devices_named("cpu,cpu"), .micro_batches = 2};
  for (const char* name : {"tokens", "features"}) options.max_shapes[name] = largest.at(name).shape();
  Server roomy{model, options};
  roomy.prepare(stored_all(largest));
  for (const int rank : {0, 1}) options.devices[rank].capacity = roomy.fit().memory[rank].total();

  Server server{model, options};
  for (const int rows : {3, 16, 9}) {
    const Tensors inputs = graph::random_batch(rows, rows);
    EXPECT_LE(difference(submit(server, inputs).get(), interpret(*model, inputs)), 1e-4);
  }
  EXPECT_REFUSAL("beyond its declared maximum", submit(server, graph::random_batch(1, 17)));
  for (const StageReport& report : server.drain())
    EXPECT_EQ(report.device_peak.total(), server.fit().memory[report.stage].total());
}

}  // namespace
}  // namespace troupe::pipeline
