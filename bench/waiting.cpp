// Trains pipelines whose stages only wait out a fixed time, so that two cores can stand in for many devices,
// and prints each one's step time beside the simulator's, as a line of JSON.

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "pipeline/schedule/generators.h"
#include "pipeline/schedule/simulator.h"
#include "troupe/trainer.h"

namespace troupe {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr Seconds pass_time{0.01};  ///< Of F, I and W each.
constexpr int micro_batches = 32;
constexpr int steps = 4;

Tensor zeros(const Shape& shape) {
  Tensor tensor{{ElementType::float32, shape}};
  std::ranges::fill(tensor.bytes(), std::byte{});
  return tensor;
}

class Waiting final : public DifferentiableStage {
 public:
  StageTraits traits() const override {
    return {.parameters = {{"weight", zeros({1})}}, .independent_rows = true};
  }

  void run(StageCall& call) override {
    call.inputs[0].copy_to(call.outputs[0]);
    std::this_thread::sleep_for(pass_time);
  }

  void backward(StageCall& call, const Gradients& gradients) override {
    gradients.outputs[0].copy_to(gradients.inputs[0]);
    call.parameters.at("weight").copy_to(gradients.parameters.at("weight"));
    std::this_thread::sleep_for(2 * pass_time);
  }
};

double measured_seconds(int devices) {
  const auto name = [](int place) { return fmt::format("x{}", place); };
  Model model;
  model.input(name(0), ElementType::float32, {any_size, 1024});
  for (int device = 0; device < devices; ++device) {
    model.add({fmt::format("wait{}", device), {name(device)}, {name(device + 1)}, device},
              std::make_shared<Waiting>());
  }
  Trainer trainer{model,
                  {.devices = std::vector<Device>(devices, {.threads = 1}), .micro_batches = micro_batches},
                  {.schedule = "1f1b"}};
  const Tensors batch{{name(0), zeros({micro_batches, 1024})}, {"labels", zeros({micro_batches, 1024})}};
  std::vector<Clock::time_point> ends;
  trainer.run([&](std::int64_t step) { return step < steps ? std::optional{batch} : std::nullopt; },
              [&](std::int64_t /*step*/, double /*loss*/) { ends.push_back(Clock::now()); });
  return Seconds{ends.back() - ends.front()}.count() / (steps - 1);
}

double simulated_seconds(int devices) {
  const pipeline::Schedule schedule = pipeline::generate_schedule("1f1b", {devices, micro_batches});
  const double pass = pass_time.count();
  return simulate(schedule, pipeline::even_costs(schedule.rank_of_stage, {pass, pass, pass})).span;
}

}  // namespace
}  // namespace troupe

int main() {
  for (const int devices : {8, 32}) {
    fmt::print("{{\"devices\": {}, \"measured_seconds\": {}, \"simulated_seconds\": {}}}\n", devices,
               troupe::measured_seconds(devices), troupe::simulated_seconds(devices));
  }
}
