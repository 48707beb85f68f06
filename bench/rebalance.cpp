// What a rebalancing costs, and what it gains when a device is slowed. It needs two idle cores, and exits
// with 1 if either misses its mark. docs/rebalancing.md explains the figures.

#include <sched.h>

#include <cstring>
#include <thread>

#include "pipeline/scenarios/scenarios.h"
#include "rebalance/ladder.h"

namespace troupe::pipeline {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

double median(std::span<const double> numbers) {
  std::vector<double> sorted(numbers.begin(), numbers.end());
  std::ranges::sort(sorted);
  return sorted[sorted.size() / 2];
}

struct Timings {
  std::vector<double> steps;  ///< From the end of each to the end of the next, so a pause is in them.
  Statistics statistics;
};

Timings time_training(const SharedModel& model, const Tensors& data, const TrainingConfig& config,
                      actors::Runtime& runtime, const std::map<std::int64_t, std::string>& changes = {}) {
  TrainingJob job{model, config, nullptr, runtime};
  const auto stepped = [&](const FitOptions::Step& step) {
    if (changes.contains(step.number)) job.set_devices(parse_devices(changes.at(step.number)));
  };
  TrainingLoop{job, stored_all(data), nullptr, {.stepped = stepped}}.run();
  Timings timings{job.history().step_seconds};
  timings.statistics = job.statistics();
  return timings;
}

/// Between two buffers that have been written before.
double plain_copy_seconds(Bytes size) {
  std::vector<char> one(size.count(), 1);
  std::vector<char> other(size.count(), 2);
  std::vector<double> seconds;
  for (int round = 0; round < 5; ++round) {
    const Clock::time_point start = Clock::now();
    std::memcpy(other.data(), one.data(), size.count());
    seconds.push_back(std::chrono::duration<double>{Clock::now() - start}.count());
    one.swap(other);
  }
  return median(seconds);
}

bool measure_pauses() {
  constexpr int layer_count = 16;
  constexpr std::int64_t width = 1024;
  constexpr std::size_t steps_between = 8;
  const Bytes state = Bytes{sizeof(float)} * width * width * layer_count * 3;
  const std::map<std::int64_t, std::string> changes{{6, "cpu@80MiB,cpu@1GiB"},
                                                    {14, "cpu@1GiB,cpu@80MiB"},
                                                    {22, "cpu@1GiB,cpu@1GiB,cpu@1GiB"},
                                                    {30, "cpu@1GiB,cpu@1GiB"}};
  TrainingConfig config = short_config("cpu@1GiB,cpu@1GiB");
  config.training.batch_size = 128;
  config.choices.schedule = "";  // The search for these two is part of the pause.
  config.choices.recomputation.reset();
  config.training.steps = 40;
  config.pipeline.slowdown_patience = 0s;
  const auto [steps, statistics] =
      time_training(ladder(layer_count, width), ladder_data(128, width), config, actors::threads(), changes);

  const double copy = plain_copy_seconds(state);
  fmt::print("The state is {}, and a plain copy of it takes {:.1f} ms.\n", to_string(state), copy * 1e3);
  fmt::print("{:28}{:>12}{:>10}{:>10}{:>10}{:>10}\n", "new devices", "moved", "step ms", "pause ms",
             "lost ms", "limit ms");
  bool holds = true;
  for (auto change = changes.begin(); const Rebalance& rebalance : statistics.rebalances) {
    const std::span after = std::span{steps}.subspan(rebalance.step, steps_between);
    const double step = median(after);
    const double lost = after.front() - step;
    const double limit = step + 3 * copy;
    fmt::print("{:28}{:>12}{:10.1f}{:10.1f}{:10.1f}{:10.1f}\n", change++->second, to_string(rebalance.moved),
               step * 1e3, rebalance.pause.count() * 1e3, lost * 1e3, limit * 1e3);
    holds = holds && std::max(lost, rebalance.pause.count()) <= limit;
  }
  return holds;
}

/// Gives each of two host devices a core, and has the second share its core with a thread that spins.
class SecondAtHalfSpeed final : public actors::Runtime {
 public:
  SecondAtHalfSpeed() {
    cpu_set_t usable;
    ensure(sched_getaffinity(0, sizeof usable, &usable) == 0 && CPU_COUNT(&usable) >= 2,
           "there are two cores");
    for (int core = 0; cores_.size() < 2; ++core) {
      if (CPU_ISSET(core, &usable)) cores_[fmt::format("cpu {}", cores_.size())] = core;
    }
    rival_ = std::jthread{[core = cores_.at("cpu 1")](const std::stop_token& stop) {
      pin(core);
      while (!stop.stop_requested()) {
      }
    }};
  }

  /// A device's streams inherit the core of its thread.
  std::unique_ptr<actors::Dispatcher> open(const std::string& name) override {
    auto dispatcher = actors::threads().open(name);
    if (cores_.contains(name)) dispatcher->post([core = cores_.at(name)] { pin(core); });
    return dispatcher;
  }

 private:
  static void pin(int core) {
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(core, &only);
    sched_setaffinity(0, sizeof only, &only);
  }

  std::map<std::string, int> cores_;
  std::jthread rival_;
};

bool measure_slowdown() {
  constexpr std::int64_t width = 384;
  constexpr std::size_t steps_timed = 7;
  const SharedModel model = ladder(24, width);
  const Tensors data = ladder_data(1024, width);
  TrainingConfig config = short_config("cpu,cpu");
  config.training.batch_size = 1024;
  config.choices.micro_batches = 16;
  SecondAtHalfSpeed runtime;
  const auto settled_seconds = [&](std::string_view title) {
    const auto [steps, statistics] = time_training(model, data, config, runtime);
    // Other work on the machine only adds time, so the fastest step under the last plan counts.
    const std::int64_t settled = statistics.rebalances.empty() ? 0 : statistics.rebalances.back().step;
    const double seconds = std::ranges::min(std::span{steps}.subspan(settled + 2));
    fmt::print("{:12}{:>8}{:8}{:10.1f}\n", title, statistics.plan->stages[1].first_node,
               statistics.rebalances.size(), seconds * 1e3);
    return seconds;
  };

  fmt::print("\nThe second of two devices runs at half speed.\n{:12}{:>8}{:>8}{:>10}\n", "cut", "layer",
             "moves", "step ms");
  config.training.steps = 70;
  config.pipeline.slowdown_patience = 2s;
  const double rebalanced = settled_seconds("rebalanced");
  config.training.steps = steps_timed + 2;
  config.pipeline.slowdown_patience = 0s;
  double best = std::numeric_limits<double>::infinity();
  // Those near the best come twice, since a disturbance of one would flatter the result.
  for (const int layer : {12, 14, 15, 16, 17, 18, 20, 15, 16, 17}) {
    config.choices.cuts = {fmt::format("layer{}", layer)};
    best = std::min(best, settled_seconds("fixed"));
  }
  fmt::print("A rebalanced step takes {:.3f} times as long as under the best fixed cut.\n",
             rebalanced / best);
  return rebalanced <= 1.1 * best;
}

}  // namespace
}  // namespace troupe::pipeline

int main() try {
  const bool pauses_hold = troupe::pipeline::measure_pauses();
  return troupe::pipeline::measure_slowdown() && pauses_hold ? 0 : 1;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 2;
}
