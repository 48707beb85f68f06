// A stage that does not return. Each case waits for seconds, so they all run at once.

#include <atomic>
#include <thread>

#include "api/support.h"

namespace troupe::test {
namespace {

using namespace std::chrono_literals;

enum class Habit : std::uint8_t { sticks_in_set_up, sticks_in_run, throws_in_second_run };

class Troubled final : public DifferentiableStage {
 public:
  Troubled(Habit habit, std::shared_future<void> release) : habit_(habit), release_(std::move(release)) {}

  StageTraits traits() const override { return {.independent_rows = true}; }

  /// Were it thought to be quicker than a transfer, the next stage's labels would queue behind its second
  /// run.
  Signature signature(const std::vector<TensorType>& inputs) const override {
    return {.outputs = inputs, .operations = 1e9};
  }

  void set_up(const Device& /*device*/) override {
    if (habit_ == Habit::sticks_in_set_up) release_.wait();
  }

  void tear_down() noexcept override { is_torn_down = true; }

  void run(StageCall& call) override {
    if (++run_count == 2 && habit_ == Habit::throws_in_second_run) {
      release_.wait();
      throw std::runtime_error{"out of luck"};
    }
    run_count.notify_all();
    if (habit_ == Habit::sticks_in_run) release_.wait();
    copy_input(call);
  }

  void backward(StageCall& /*call*/, const Gradients& gradients) override {
    gradients.outputs[0].copy_to(gradients.inputs[0]);
  }

  std::atomic<int> run_count = 0;
  std::atomic<bool> is_torn_down = false;

 private:
  Habit habit_;
  std::shared_future<void> release_;
};

Model ending_in(std::shared_ptr<Stage> middle, std::shared_ptr<Stage> last) {
  Model model = model_of_width(1);
  model.add({"first", {"x"}, {"g"}, 0}, [](const Expression& x) { return nn::linear("first", x, 1, 1); });
  model.add({"middle", {"g"}, {"h"}, 0}, std::move(middle));
  return model.add({"last", {"h"}, {"y"}, 1}, std::move(last));
}

Pipeline impatient_with(std::shared_ptr<Stage> last) {
  PipelineOptions options = on_hosts(2);
  options.timeout = 1s;
  return Pipeline{ending_in(make_stage(copy_input), std::move(last)), options};
}

void stall_a_request(const std::shared_ptr<Troubled>& stage) {
  Pipeline pipeline = impatient_with(stage);
  EXPECT_ERROR("stage 1 on cpu 1: waiting to finish 1F0", y_for(pipeline, column({1})));
  EXPECT_ERROR("has stalled", y_for(pipeline, column({2})));
}

void stall_loading(const std::shared_ptr<Troubled>& stage) {
  Pipeline pipeline = impatient_with(stage);
  EXPECT_ERROR("stage 1 on cpu 1: in a call that has not returned", pipeline.prepare(column({1})));
}

void stall_shutting_down(const std::shared_ptr<Troubled>& stage) {
  std::future<Tensors> outputs;
  {
    Pipeline pipeline = impatient_with(stage);
    outputs = pipeline.submit(column({1}));
    stage->run_count.wait(0);
  }
  EXPECT_THROW(outputs.get(), Error);
}

/// The timeout is a year, so only the error can end the step.
void fail_a_step_beside(const std::shared_ptr<Troubled>& stage) {
  PipelineOptions options = on_hosts(2, 2);
  options.timeout = std::chrono::years{1};
  const std::shared_future<void> has_stuck =
      std::async(std::launch::async, [&] { stage->run_count.wait(0); });
  Trainer trainer{ending_in(std::make_shared<Troubled>(Habit::throws_in_second_run, has_stuck), stage),
                  options,
                  {.schedule = "gpipe"}};
  const Tensor rows = column({1, 2}).at("x");
  EXPECT_ERROR("out of luck", trainer.step({{"x", rows}, {"labels", rows}}));
}

TEST(StuckStage, HoldsUpNoCallerAndIsClearedAwayIfItReturns) {
  std::promise<void> release;
  const std::shared_future<void> released = release.get_future();
  std::vector<std::shared_ptr<Troubled>> stages;
  const auto stage_that = [&](Habit habit) {
    return stages.emplace_back(std::make_shared<Troubled>(habit, released));
  };
  {
    const std::array cases{std::jthread{stall_a_request, stage_that(Habit::sticks_in_run)},
                           std::jthread{stall_loading, stage_that(Habit::sticks_in_set_up)},
                           std::jthread{stall_shutting_down, stage_that(Habit::sticks_in_run)},
                           std::jthread{fail_a_step_beside, stage_that(Habit::sticks_in_run)}};
  }
  EXPECT_TRUE(has_stuck_stages());
  for (const auto& stage : stages) EXPECT_FALSE(stage->is_torn_down);

  release.set_value();
  while (has_stuck_stages()) std::this_thread::sleep_for(1ms);
  for (const auto& stage : stages) {
    EXPECT_TRUE(stage->is_torn_down);
    EXPECT_EQ(stage.use_count(), 1);
  }
}

}  // namespace
}  // namespace troupe::test
