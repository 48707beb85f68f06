#include <gtest/gtest.h>

#include "kernels/routine.h"
#include "pipeline/compile/layout/step_estimate.h"
#include "pipeline/schedule/simulator.h"
#include "planner/jobs.h"

namespace troupe::pipeline {
namespace {

class Untimed final : public kernels::Routine {
  std::shared_ptr<void> settle(const kernels::LaunchTarget& /*target*/) const override { return nullptr; }
  void launch(const kernels::LaunchTarget& /*target*/,
              const kernels::Arguments& /*arguments*/) const override {}
  std::shared_ptr<const Routine> backward() const override { return nullptr; }
};

/// Eight stages that are predicted to take less time than a message does.
class TransferOrder : public testing::Test {
 protected:
  /// The step's time over the simulator's, if the order is made from `predicted` and all stages then take
  /// equally long, and far longer than a message.
  double slowness(const Program& predicted) const {
    const std::vector programs(plan_.schedule.micro_batch_count, std::make_shared<const Program>(predicted));
    GlobalOrder global_order = make_global_order(plan_, plan_.schedule, programs, nullptr);
    const auto real = std::make_shared<Program>(predicted);
    for (Task& task : real->tasks) task.cost = {.launches = task.pass == Pass::forward ? 1e6 : 2e6};
    for (Part& part : global_order.parts) part.program = real;
    return step_estimate(global_order, plan_).seconds / simulate(plan_.schedule, costs_of(*real, plan_)).span;
  }

  const TestJob job_ =
      TestJob::of(test::tiny_mlp(std::vector<std::int64_t>(17, 4)),
                  {{"x", test::random_floats({32, 4}, 1)}, {"labels", test::random_integers({32}, 2, 4)}});
  const TrainingPlan planned_ = job_.plan(job_.choices(std::vector(8, 1_GiB), "1f1b", 32));
  const Plan& plan_ = planned_.fit.plan;
  Program program_ = *planned_.programs.front();
};

TEST_F(TransferOrder, SuitsStagesThatAreAllSlowerThanPredicted) {
  for (Task& task : program_.tasks) task.cost = {.launches = task.pass == Pass::forward ? 2.0 : 4.0};
  EXPECT_NEAR(slowness(program_), 1, 0.01);
}

TEST_F(TransferOrder, IsMadeForEvenStagesIfOneDoesNotSayHowLongItTakes) {
  program_.tasks.back().cost.launches *= 10;
  EXPECT_GT(slowness(program_), 1.1);
  program_.tasks.back().instructions.front().call.routine = std::make_shared<Untimed>();
  EXPECT_NEAR(slowness(program_), 1, 0.01);
}

}  // namespace
}  // namespace troupe::pipeline
