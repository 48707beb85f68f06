// Request options, tensors, and the adapters.

#include <boost/asio/bind_cancellation_slot.hpp>
#include <boost/asio/bind_executor.hpp>
#include <boost/asio/io_context.hpp>
#include <spdlog/sinks/ostream_sink.h>
#include <spdlog/spdlog.h>

#include <numeric>
#include <semaphore>
#include <thread>

#include "api/support.h"
#include "troupe/asio.h"
#include "troupe/dlpack.h"

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;

/// A pipeline that copies "x" to "y", for as many requests as its gate has been released for.
class Gated : public testing::Test {
 protected:
  std::counting_semaphore<> gate{0};
  std::atomic<int> run_count = 0;
  Pipeline pipeline{model_of_width(1).add({"gate", {"x"}, {"y"}}, make_stage([this](StageCall& call) {
                                            gate.acquire();
                                            ++run_count;
                                            copy_input(call);
                                          })),
                    on_hosts(1)};
};

TEST_F(Gated, RequestsThatAreCancelledOrLateAreNotComputed) {
  std::stop_source stop;
  auto first = pipeline.submit(column({1}), {.deadline = std::chrono::steady_clock::now() + 1h});
  auto cancelled = pipeline.submit(column({2}), {.cancellation = stop.get_token()});
  const auto deadline = std::chrono::steady_clock::now() + 20ms;
  auto late = pipeline.submit(column({3}), {.deadline = deadline});
  stop.request_stop();
  std::this_thread::sleep_until(deadline);
  gate.release(1000);
  EXPECT_THAT(floats_of(first.get().at("y")), ElementsAre(1));
  EXPECT_THROW(cancelled.get(), Cancelled);
  EXPECT_THROW(late.get(), DeadlineExceeded);
  EXPECT_EQ(run_count, 1);
}

TEST_F(Gated, StatisticsShowWorkThatWaits) {
  EXPECT_THAT(pipeline.statistics(), ElementsAre());
  std::array futures{pipeline.submit(column({1})), pipeline.submit(column({2})),
                     pipeline.submit(column({3}))};
  const auto reaches_depth = [&](int depth) {
    for (int tries = 0; tries < 20'000 && pipeline.statistics().at(0).queue_depth != depth; ++tries)
      std::this_thread::sleep_for(1ms);
    return pipeline.statistics().at(0).queue_depth == depth;
  };
  gate.release();
  EXPECT_TRUE(reaches_depth(2));
  gate.release(2);
  EXPECT_TRUE(reaches_depth(0));
  const StageStatistics stage = pipeline.statistics().at(0);
  EXPECT_EQ(stage.first_node, "gate");
  EXPECT_GT(stage.busy.count(), 0);
  EXPECT_GT(stage.device_memory, Bytes{});
}

TEST_F(Gated, OutputsGoToTheCallersBuffersAndCanBeHeld) {
  gate.release(1000);
  std::array<float, 2> own{};
  const Tensor buffer = Tensor::borrow({ElementType::float32, {2, 1}}, own.data());
  EXPECT_EQ(
      pipeline.submit(column({5, 6}), {.outputs = {{"y", buffer}}}).get().at("y").values<float>().data(),
      own.data());
  EXPECT_THAT(own, ElementsAre(5, 6));
  EXPECT_REFUSAL("its buffer is float32[2, 1]", y_for(pipeline, column({5}), {.outputs = {{"y", buffer}}}));
  EXPECT_REFUSAL("\"z\", which is not an output",
                 y_for(pipeline, column({5, 6}), {.outputs = {{"z", buffer}}}));

  std::vector<Tensor> held(200);
  for (float number = 0; Tensor & tensor : held) tensor = pipeline.submit(column({number++})).get().at("y");
  for (float number = 0; const Tensor& tensor : held) EXPECT_THAT(floats_of(tensor), ElementsAre(number++));
}

TEST_F(Gated, AsioHandlersRunOnTheirExecutorAndCanCancel) {
  namespace asio = boost::asio;
  asio::io_context context;
  asio::cancellation_signal signal;
  std::vector<std::string> heard;
  const auto handler = [&] {
    return asio::bind_executor(context, [&, moves_only = std::make_unique<int>()](
                                            const std::exception_ptr& error, const Tensors& outputs) {
      EXPECT_TRUE(context.get_executor().running_in_this_thread());
      heard.push_back(error ? message_of(error) : to_string(outputs.at("y")));
    });
  };
  async_submit(pipeline, column({1.5}), handler());
  async_submit(pipeline, column({2}), asio::bind_cancellation_slot(signal.slot(), handler()));
  signal.emit(asio::cancellation_type::terminal);
  gate.release(1000);
  context.run();
  EXPECT_THAT(heard,
              testing::UnorderedElementsAre("float32[1, 1] on cpu {1.5}", "the request was cancelled"));
}

TEST_F(Gated, PostingNeverWaitsAndClosingFinishesAll) {
  constexpr int count = 300;  // Far more than may be in flight.
  std::vector<float> results;
  std::stop_source stop;
  for (int index = 0; index < count; ++index) {
    pipeline.post(column({static_cast<float>(index)}),
                  [&](const std::exception_ptr& error, const Tensors& outputs) {
                    results.push_back(error ? -1 : floats_of(outputs.at("y")).front());
                  });
  }
  std::promise<std::exception_ptr> last;
  pipeline.post(column({0}),
                [&](const std::exception_ptr& error, const Tensors& /*outputs*/) { last.set_value(error); },
                {.cancellation = stop.get_token()});
  stop.request_stop();
  EXPECT_THROW(std::rethrow_exception(last.get_future().get()), Cancelled);  // While the gate is still shut.

  gate.release(1000);
  pipeline.close();
  std::vector<float> expected(count);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(results, expected);
  EXPECT_EQ(run_count, count);
  EXPECT_EQ(pipeline.statistics().size(), 1);
  EXPECT_THROW(pipeline.submit(column({1})), Cancelled);
  pipeline.close();
}

TEST_F(Gated, DestroyingEndsEachPostedRequestOnce) {
  constexpr int count = 300;
  int ended_count = 0;
  int cancelled_count = 0;

  {
    Pipeline doomed = std::move(pipeline);
    const auto note = [&](const std::exception_ptr& error, const Tensors& /*outputs*/) {
      ++ended_count;
      if (error && ++cancelled_count == 1) gate.release(1000);
    };
    for (int index = 0; index < count; ++index) doomed.post(column({1}), note);
  }
  EXPECT_EQ(ended_count, count);
  EXPECT_GE(cancelled_count, count - 64);
}

TEST(Logging, GoesToTheHostProgramsLogger) {
  std::ostringstream text;
  spdlog::register_logger(
      std::make_shared<spdlog::logger>("troupe", std::make_shared<spdlog::sinks::ostream_sink_mt>(text)));
  Pipeline{model_of_width(1).add({"copy", {"x"}, {"y"}}, make_stage(copy_input)), on_hosts(1)}.submit(
      column({1}),
      [](const std::exception_ptr& /*error*/, const Tensors& /*outputs*/) { throw Error{"careless"}; });
  spdlog::drop("troupe");
  EXPECT_THAT(text.str(), testing::HasSubstr("careless"));
}

TEST(Tensors, PrintWithTheirDevice) {
  EXPECT_EQ(to_string(Tensor::of<std::int8_t>({9}, {-1, 2, 3, 4, 5, 6, 7, 8, 9})),
            "int8[9] on cpu {-1, 2, 3, 4, 5, 6, 7, 8, ...}");
  std::uint16_t half = 0xc100;
  EXPECT_EQ(to_string(Tensor::borrow({ElementType::float16, {}}, &half)), "float16[] on cpu {-2.5}");
  EXPECT_EQ(to_string(Tensor::borrow({ElementType::float16, {1}}, &half, {DeviceKind::cuda, 3})),
            "float16[1] on cuda:3");
}

TEST(Tensors, CrossDlpackWithoutACopy) {
  auto numbers = std::make_shared<std::array<std::int32_t, 6>>();
  const std::weak_ptr<void> alive = numbers;
  const void* address = numbers.get();
  DLManagedTensor* managed =
      to_dlpack({{ElementType::int32, {2, 3}}, std::move(numbers), {DeviceKind::cuda, 1}});
  DLTensor& described = managed->dl_tensor;
  EXPECT_EQ(described.data, address);
  EXPECT_EQ(std::tuple(described.device.device_type, described.device.device_id, described.dtype.code,
                       described.dtype.bits),
            std::tuple(kDLCUDA, 1, kDLInt, 32));

  std::array<std::int64_t, 2> strides{1, 2};
  described.strides = strides.data();
  EXPECT_REFUSAL("not dense", from_dlpack(managed));
  strides = {3, 1};
  described.shape[0] = 1;
  described.byte_offset = 12;
  {
    const Tensor back = from_dlpack(managed);
    EXPECT_EQ(to_string(back), "int32[1, 3] on cuda:1");
    EXPECT_EQ(back.bytes().data() - 12, address);
    EXPECT_FALSE(alive.expired());
  }
  EXPECT_TRUE(alive.expired());
}

}  // namespace
}  // namespace troupe::test
