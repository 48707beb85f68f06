#include <gmock/gmock.h>

#include <future>
#include <numeric>

#include "memory/arena.h"
#include "memory/counter.h"
#include "memory/host_backend.h"
#include "memory/host_stream.h"
#include "memory/tensor_pool.h"
#include "troupe/error.h"
#include "troupe/tensor.h"

namespace troupe::memory {
namespace {

TEST(Accountant, FollowsChargesAndRemembersThePeak) {
  Accountant accountant{10_KiB};
  const Accountant::Charge weights = accountant.charge({Use::weights, 4_KiB});
  Accountant::Charge scratch =
      accountant.charge(Footprint{Use::activations, 5_KiB} + Footprint{Use::links, 1_KiB});
  scratch.reset();
  scratch = accountant.charge({Use::workspace, 2_KiB});
  scratch = accountant.charge({Use::optimizer_state, 1_KiB});
  EXPECT_EQ(to_string(accountant.current()), "5.0 KiB (weights 4.0 KiB, optimizer state 1.0 KiB)");
  EXPECT_EQ(to_string(accountant.peak()), "10.0 KiB (weights 4.0 KiB, activations 5.0 KiB, links 1.0 KiB)");
}

TEST(Arena, ChargesBuffersWhileTheyAreHeld) {
  HostBackend backend{{}};
  Accountant accountant{4_MiB};
  Arena arena{backend, accountant};
  Buffer held;
  for (const Bytes size : {Bytes{3}, 3_MiB, Bytes{}}) {
    Buffer buffer = arena.allocate({Use::gradients, size});
    std::ranges::fill(buffer.bytes(), std::byte{1});
    held = std::move(buffer);
    EXPECT_EQ(held.size(), size);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(held.data()) % alignment, 0);
    EXPECT_EQ(accountant.current(), Footprint(Use::gradients, size));
  }
}

TEST(Arena, RefusesOneByteTooMany) {
  HostBackend backend{{}};
  Accountant accountant{2_KiB};
  Arena arena{backend, accountant};
  const Buffer weights = arena.allocate({Use::weights, 2_KiB});
  EXPECT_THAT(
      [&] { arena.allocate({Use::links, Bytes{1}}); },
      testing::ThrowsMessage<Refusal>(testing::StrEq(
          "another 1 B (links 1 B) does not fit a device of 2.0 KiB that holds 2.0 KiB (weights 2.0 KiB)")));
  EXPECT_EQ(accountant.current().total(), 2_KiB);
  EXPECT_EQ(accountant.peak().total(), 2_KiB);
}

TEST(Tensor, SharesRowsAndKeepsThemAlive) {
  const Tensor rows = Tensor::of<int>({3, 2}, {0, 1, 2, 3, 4, 5}).rows(1, 2);
  EXPECT_EQ(rows.shape(), (Shape{2, 2}));
  rows.rows(1, 1).values<int>()[0] = 9;
  EXPECT_TRUE(std::ranges::equal(rows.values<int>(), std::array{2, 3, 9, 5}));
  EXPECT_TRUE(rows.rows(2, 0).bytes().empty());
}

TEST(Tensor, RefusesWhatItDoesNotHold) {
  const Tensor tensor = Tensor::of<float>({2}, {1, 2});
  EXPECT_THROW(tensor.values<int>(), Refusal);
  EXPECT_THROW(tensor.rows(1, 2), Refusal);
  EXPECT_THROW(tensor.rows(-1, 1), Refusal);
  EXPECT_THROW(Tensor::of<float>({}, {1}).rows(0, 1), Refusal);
  EXPECT_THROW(Tensor::of<float>({3}, {1, 2}), Refusal);
  EXPECT_THROW(Tensor(tensor.type(), nullptr), Refusal);
}

TEST(Counter, EndsWaitsOnceAbandoned) {
  Counter counter;
  counter.advance();
  EXPECT_TRUE(counter.wait_for(1));
  auto waiter = std::async(std::launch::async, [&] { return counter.wait_for(2); });
  EXPECT_EQ(waiter.wait_for(std::chrono::milliseconds{2}), std::future_status::timeout);
  counter.abandon();
  EXPECT_FALSE(waiter.get());
  EXPECT_FALSE(counter.wait_for(3));
}

TEST(HostStream, RunsItsWorkInOrderAndFinishesItWhenDestroyed) {
  std::array source{1, 2, 3};
  std::array<int, 3> destination{};
  std::array<int, 3> notified{};
  {
    HostStream stream{"test"};
    stream.submit([&] { source[2] = 7; });
    stream.copy(destination.data(), source.data(), sizeof source);
    stream.fill_zero(destination.data(), sizeof(int));
    stream.notify([&] { notified = destination; });
  }
  EXPECT_EQ(notified, (std::array{0, 2, 7}));
}

TEST(HostStream, TakesTurnsWithAnotherThroughEvents) {
  // The pauses sweep past the end of the polling, where a wake-up could be lost.
  const auto pause = [](int turn) {
    const auto end = std::chrono::steady_clock::now() + std::chrono::nanoseconds{turn * 10};
    while (std::chrono::steady_clock::now() < end) {
    }
  };
  std::vector<int> expected(3000);
  std::iota(expected.begin(), expected.end(), 0);
  std::vector<int> order;
  std::array streams{HostStream{"even"}, HostStream{"odd"}};
  for (const int turn : expected) {
    streams.at(turn % 2).wait(streams.at(1 - turn % 2).record());
    streams.at(turn % 2).submit([&, turn] { pause(turn), order.push_back(turn); });
  }
  streams[1].synchronize();
  EXPECT_EQ(order, expected);
}

TEST(HostStream, LeavesBriefTasksToTheThreadThatMakesThemReady) {
  const auto gate = std::make_shared<Counter>();
  std::thread::id brief;
  std::thread::id long_one;
  HostStream stream{"test"};
  stream.enqueue({gate, 2, [&] { brief = std::this_thread::get_id(); }});
  stream.submit([&] { long_one = std::this_thread::get_id(); });
  gate->advance();
  EXPECT_EQ(brief, std::thread::id{});
  gate->advance();
  EXPECT_EQ(brief, std::this_thread::get_id());
  stream.synchronize();
  EXPECT_NE(long_one, std::thread::id{});
  EXPECT_NE(long_one, brief);
}

TEST(HostStream, ReportsItsFirstErrorOnceAndCarriesOn) {
  HostStream stream{"test"};
  bool carried_on = false;
  stream.submit([] { throw Refusal{"first"}; });
  stream.submit([] { throw Error{"second"}; });
  stream.submit([&] { carried_on = true; });
  EXPECT_THROW(stream.synchronize(), Refusal);
  EXPECT_TRUE(carried_on);
  EXPECT_NO_THROW(stream.synchronize());
}

TEST(HostStream, DropsWhatATaskHoldsBeforeItCountsAsFinished) {
  HostStream stream{"test"};
  const auto held = std::make_shared<int>();
  stream.submit([held] {});
  stream.synchronize();
  EXPECT_EQ(held.use_count(), 1);
}

TEST(TensorPool, ReusesOnlyWhatNoViewHolds) {
  std::optional<TensorPool> pool{std::in_place};
  const TensorType type{ElementType::int32, {4, 8}};
  Tensor view = pool->make(type).rows(0, 1);
  const std::byte* const first = view.bytes().data();
  const Tensor second = pool->make(type);
  EXPECT_NE(second.bytes().data(), first);

  view = {};
  EXPECT_NE(Tensor{type}.bytes().data(), first);
  EXPECT_NE(pool->make({ElementType::int32, {5, 8}}).bytes().data(), first);
  const Tensor third = pool->make(type);
  EXPECT_EQ(third.bytes().data(), first);

  pool.reset();
  std::ranges::fill(third.values<std::int32_t>(), 7);
  EXPECT_THAT(third.values<std::int32_t>(), testing::Each(7));
}

}  // namespace
}  // namespace troupe::memory
