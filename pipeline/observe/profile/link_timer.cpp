#include "pipeline/observe/profile/link_timer.h"

#include "pipeline/runtime/engine.h"
#include "pipeline/schedule/generators.h"

namespace troupe::pipeline {
namespace {

/// An invocation that has no inputs or outputs.
class EmptyInvocation final : public Invocation {
 public:
  Tensor input(std::int64_t /*micro_batch*/, const std::string& /*name*/) override { return {}; }
  void output(std::int64_t /*micro_batch*/, const std::string& /*name*/,
              std::span<const std::byte> /*bytes*/) override {}
  void finish(std::exception_ptr /*error*/) override {}
};

/// Two stages take turns to wait for a message and send it back.
GlobalOrder ping_pong_of(Bytes size, int hops) {
  ProgramBuilder builder{2};
  const std::array blocks{builder.add_block({0, 1, memory::Use::links, size}),
                          builder.add_block({1, 0, memory::Use::links, size})};
  GlobalOrder global_order{.arenas = {2, {memory::Use::links, size}}};
  for (int hop = 0; hop < hops; ++hop) {
    const int stage = hop % 2;
    const int task = builder.add_task(stage, {});
    builder.task(task).blocks_written.insert(blocks[stage].index);
    builder.send(task, 1 - stage, {blocks[stage], blocks[1 - stage], size});
    global_order.entries.push_back({0, {Item::Kind::task, task}});
    global_order.entries.push_back({0, {Item::Kind::transfer, builder.task(task).sends.front()}});
  }
  const SharedProgram program = std::move(builder).finish();
  global_order.parts.push_back({program, 0, std::vector<Bytes>(program->blocks.size())});
  return global_order;
}

}  // namespace

LinkSpeed time_link(const std::shared_ptr<const graph::Model>& model, const Device& one,
                    const Device& other) {
  const Plan plan{{one, other}, inference_schedule({0, 1}, 1), std::vector<Plan::Stage>(2)};
  Engine engine{{model, plan, std::chrono::minutes{1}}, std::make_unique<StepAdmission>()};
  const auto seconds_per_hop = [&](Bytes size, int hops) {
    const auto global_order = std::make_shared<const GlobalOrder>(ping_pong_of(size, hops));
    engine.install({{global_order->parts.front().program}, global_order->arenas, initial_state(model)});
    std::array<double, 5> seconds{};
    for (double& taken : seconds) {
      const auto start = std::chrono::steady_clock::now();
      engine.submit(std::make_shared<StepSubmission>(std::make_shared<EmptyInvocation>(), global_order));
      engine.drain();
      taken = std::chrono::duration<double>{std::chrono::steady_clock::now() - start}.count() / hops;
    }
    std::ranges::sort(seconds);
    return seconds[seconds.size() / 2];
  };
  const Bytes large = std::min({16_MiB, *one.capacity, *other.capacity});
  const double latency = seconds_per_hop(std::min(Bytes{memory::alignment}, large), 64);
  const double total = seconds_per_hop(large, 8);
  // Devices too small for a message that takes longer than the latency give only a lower bound.
  return {static_cast<double>(large.count()) / std::max(total - latency, total / 2), latency};
}

}  // namespace troupe::pipeline
