// Small requests that wait together.

#include <gtest/gtest.h>

#include "pipeline/scenarios/scenarios.h"
#include "pipeline/serve/front_end.h"
#include "rebalance/ladder.h"

namespace troupe::pipeline {
namespace {

class Joining : public testing::Test {
 protected:
  using Scope = graph::FormulaModel::Scope;

  void start(const std::function<graph::Value(const Scope&)>& last, bool joins = true) {
    model->add_node("y", last);
    model->outputs = {"y"};
    server.emplace(
        model,
        PipelineOptions{.devices = devices_named("cpu,cpu"), .micro_batches = 1, .join_requests = joins});
    front_end.emplace(*server, *model);
  }

  std::future<Tensors> post(const Tensors& inputs, const std::shared_future<void>& gate = {}) {
    const auto outputs = std::make_shared<Tensors>();
    const auto promise = std::make_shared<std::promise<Tensors>>();
    const auto open = [=](const io::TensorTypes& types) {
      OutputSinks sinks = open_into(*outputs, types);
      sinks["y"] = [gate, sink = sinks["y"]](std::size_t offset, std::span<const std::byte> part) {
        if (gate.valid()) gate.wait();
        sink(offset, part);
      };
      return sinks;
    };
    front_end->submit(
        {.inputs = stored_all(inputs), .open_outputs = open, .done = [=](const std::exception_ptr& error) {
           error ? promise->set_exception(error) : promise->set_value(*outputs);
         }});
    return promise->get_future();
  }

  /// Has the requests wait behind three that fill the pipeline. Gives the micro-batches that they took.
  std::int64_t serve_together(const std::vector<Tensors>& requests,
                              const std::function<void(const Tensors&, std::future<Tensors>)>& check) {
    for (const Tensors& request : requests) server->prepare(stored_all(request));
    const std::int64_t before = server->statistics().finished_count;
    std::promise<void> opening;
    const std::shared_future<void> gate = opening.get_future();
    std::vector<std::future<Tensors>> results;
    for (const Tensors& request : {requests[0], requests[0], requests[0]})
      results.push_back(post(request, gate));
    for (const Tensors& request : requests) results.push_back(post(request));
    opening.set_value();
    for (std::size_t index = 0; index < requests.size(); ++index)
      check(requests[index], std::move(results[3 + index]));
    server->drain();
    return server->statistics().finished_count - before - 3;
  }

  std::int64_t serve_together(const std::vector<Tensors>& requests) {
    return serve_together(requests, [&](const Tensors& request, std::future<Tensors> result) {
      EXPECT_LT(difference(result.get(), interpret(*model, request)), 1e-5);
    });
  }

  /// Of 1, 2, 1, 3 and 1 rows.
  static std::vector<Tensors> mixed_requests() {
    const Tensor all = ladder_data(8, 16).at("x");
    return {{{"x", all.rows(0, 1)}},
            {{"x", all.rows(1, 2)}},
            {{"x", all.rows(3, 1)}},
            {{"x", all.rows(4, 3)}},
            {{"x", all.rows(7, 1)}}};
  }

  bool compile_for_eight() { return server->compile_joined(stored_all({{"x", ladder_data(8, 16).at("x")}})); }

  std::shared_ptr<graph::FormulaModel> model = ladder(4, 16);
  std::optional<Server> server;
  std::optional<FrontEnd> front_end;
};

TEST_F(Joining, MakesOneMicroBatchOfRequestsOfAnyRowsWhereverTheOutputHasThem) {
  start([](const Scope& scope) { return swap_axes(scope["layer3"], 0, 1); });
  server->prepare(stored_all(mixed_requests()[0]));
  ASSERT_TRUE(compile_for_eight());
  EXPECT_EQ(serve_together(mixed_requests()), 1);
}

TEST_F(Joining, CompilesForACompanyThatItHasSeenWithoutMakingItWait) {
  start([](const Scope& scope) { return tanh(scope["layer3"]); });
  std::vector requests(3, mixed_requests()[0]);
  EXPECT_GT(serve_together(requests), 1);
  while (serve_together(requests) > 1) std::this_thread::yield();
}

TEST_F(Joining, LeavesRequestsApartIfTheirRowsMix) {
  start([](const Scope& scope) { return scope["layer3"] - mean(scope["layer3"], {0}); });
  server->prepare(stored_all(mixed_requests()[0]));
  EXPECT_FALSE(compile_for_eight());
  EXPECT_EQ(serve_together(mixed_requests()), 5);
}

TEST_F(Joining, LeavesRequestsApartIfTheModelReadsTheirNumberOfRows) {
  start([](const Scope& scope) { return scope["layer3"] * scope["x"].size(0); });
  server->prepare(stored_all(mixed_requests()[0]));
  EXPECT_FALSE(compile_for_eight());
  EXPECT_EQ(serve_together(mixed_requests()), 5);
}

TEST_F(Joining, TakesNoSharedInputForRowsBecauseItHasAsMany) {
  model->add_input("table", {ElementType::float32, {16}});
  model->inputs.back().dimensions->front().label = "entries";
  start([](const Scope& scope) { return tanh(scope["table"]); });
  model->outputs.emplace_back("layer3");
  const Tensor table = ladder_data(8, 16).at("x");
  std::vector<Tensors> requests = mixed_requests();
  for (Tensors& request : requests) request["table"] = table;
  server->prepare(stored_all(requests[0]));
  ASSERT_TRUE(server->compile_joined(stored_all({{"x", table}, {"table", table}})));
  const auto check = [&](const Tensors& /*request*/, std::future<Tensors> result) {
    EXPECT_EQ(result.get().at("y").shape(), table.shape());
  };
  EXPECT_EQ(serve_together(requests, check), 5);
}

TEST_F(Joining, CanBeTurnedOff) {
  start([](const Scope& scope) { return tanh(scope["layer3"]); }, false);
  server->prepare(stored_all(mixed_requests()[0]));
  ASSERT_TRUE(compile_for_eight());
  EXPECT_EQ(serve_together(mixed_requests()), 5);
}

TEST_F(Joining, FailsOnlyTheRequestThatIsAtFault) {
  start([](const Scope& scope) {
    return gather_elements(scope["layer3"], cast(scope["x"] / 100, ElementType::int64), 1);
  });
  std::vector<Tensors> requests = mixed_requests();
  requests[2].at("x").values<float>()[5] = 9900;
  server->prepare(stored_all(requests[0]));
  ASSERT_TRUE(compile_for_eight());
  const std::int64_t count =
      serve_together(requests, [&](const Tensors& request, std::future<Tensors> result) {
        if (&request == &requests[2]) {
          EXPECT_THROW(result.get(), Refusal);
        } else {
          EXPECT_LT(difference(result.get(), interpret(*model, request)), 1e-5);
        }
      });
  EXPECT_EQ(count, 1 + 5);
}

}  // namespace
}  // namespace troupe::pipeline
