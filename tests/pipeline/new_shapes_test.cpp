// What a request of a new shape holds up.

#include <gtest/gtest.h>

#include <semaphore>
#include <thread>

#include "pipeline/scenarios/scenarios.h"
#include "rebalance/ladder.h"

namespace troupe::pipeline {
namespace {

Tensors rows_of_16(std::int64_t count) { return {{"x", ladder_data(count, 16).at("x")}}; }

TEST(NewShapes, AreCompiledWhileKnownOnesAreServed) {
  const auto model = ladder(4, 16);
  std::binary_semaphore is_compiling{0};
  std::promise<void> may_go_on;
  std::once_flag once;
  model->add_node("slow", [&](const graph::FormulaModel::Scope& scope) {
    if (scope["x"].size(0) == 7) {
      std::call_once(once, [&] {
        is_compiling.release();
        may_go_on.get_future().wait();
      });
    }
    return tanh(scope["layer3"]);
  });
  model->outputs = {"slow"};
  Server server{model, {.devices = devices_named("cpu,cpu"), .micro_batches = 1}};
  const Tensors known = submit(server, rows_of_16(9)).get();

  auto newcomer = std::async(std::launch::async, [&] { return submit(server, rows_of_16(7)).get(); });
  is_compiling.acquire();
  EXPECT_EQ(difference(submit(server, rows_of_16(9)).get(), known), 0);
  may_go_on.set_value();
  EXPECT_LT(difference(newcomer.get(), interpret(*model, rows_of_16(7))), 1e-5);
}

TEST(NewShapes, AreAdmittedWhileEarlierRequestsAreInFlight) {
  const auto model = ladder(4, 16);
  Server server{model, {.devices = devices_named("cpu,cpu"), .micro_batches = 1}};
  std::binary_semaphore gate{0};
  const auto held_back = [&](const io::TensorTypes& /*types*/) {
    return OutputSinks{
        {"layer3", [&](std::size_t /*offset*/, std::span<const std::byte> /*part*/) { gate.acquire(); }}};
  };
  server.submit({.inputs = stored_all(rows_of_16(64)),
                 .open_outputs = held_back,
                 .done = [](const std::exception_ptr& /*error*/) {}});
  std::future<Tensors> next = submit(server, rows_of_16(48));
  // If the pipeline drained first, this would last until the test's time is up.
  while (server.statistics().in_flight_count < 2) std::this_thread::yield();
  gate.release();
  EXPECT_LT(difference(next.get(), interpret(*model, rows_of_16(48))), 1e-5);
}

}  // namespace
}  // namespace troupe::pipeline
