// The double is worth only what it catches, so each test here does something wrong.
#include <gtest/gtest-spi.h>

#include <set>

#include "cuda/exchanges.h"
#include "cuda/expectations.h"
#include "kernels/cuda/vendor.h"
#include "memory/cuda/replay.h"

namespace troupe::gpu_tests {
namespace {

using namespace std::chrono_literals;

void expect_misuse(Gpus& gpus, const char* cause, const std::function<void()>& call) {
  EXPECT_THAT(error_of(call), HasSubstr(cause));
  EXPECT_THAT(gpus.take_misuses(), ElementsAre(HasSubstr(cause)));
}

TEST(DoubleDeathTest, FaultsWhenTheHostTouchesDeviceMemory) {
  const Gpus gpus;
  Bench bench{0};
  const auto buffer = bench.put(Content(16));
  EXPECT_DEATH(static_cast<volatile std::byte&>(buffer[0]) = std::byte{1}, "");
}

TEST(Double, RejectsTheWrongCurrentGpu) {
  Gpus gpus;
  Bench first{0};
  const auto buffer = first.allocate(8);
  Bench second{1};
  expect_misuse(gpus, "not of the current GPU", [&] { first.stream->fill_zero(buffer.data(), 8); });
  expect_misuse(gpus, "allocation of the stream's GPU", [&] { second.stream->fill_zero(buffer.data(), 8); });
  std::jthread{[&] { expect_misuse(gpus, "no current GPU", [&] { first.allocate(8); }); }}.join();
}

TEST(Double, RejectsCopiesThatOverrunOverlapOrUsePageableMemory) {
  Gpus gpus;
  Bench bench{0};
  std::byte* buffer = bench.allocate(8).data();
  Content pageable(8);
  expect_misuse(gpus, "not within an allocation", [&] { bench.stream->fill_zero(buffer, 9); });
  expect_misuse(gpus, "not within an allocation", [&] { bench.stream->copy(buffer, pageable.data(), 8); });
  expect_misuse(gpus, "overlap", [&] { bench.stream->copy(buffer, buffer + 3, 4); });
}

TEST(Double, RunsStreamsLateAndInEitherOrder) {
  std::set<std::byte> outcomes;
  for (std::uint64_t seed = 0; seed < 40; seed += 2) {
    const Gpus gpus{{.seed = seed}};
    Bench bench{0};
    const auto other = bench.backend->make_stream("other");
    const memory::Allocation seen = bench.backend->allocate_staging(Bytes{1});
    const auto cell = bench.put(Content{std::byte{7}});
    other->fill_zero(cell.data(), 1);
    bench.stream->copy(seen.get(), cell.data(), 1);
    EXPECT_EQ(*seen, std::byte{0xff});
    bench.stream->synchronize();
    outcomes.insert(*seen);
  }
  EXPECT_THAT(outcomes, ElementsAre(std::byte{0}, std::byte{7}));
}

TEST(Double, RunsAGraphOnlyWhenItIsLaunchedAndAtItsOwnAddresses) {
  Gpus gpus;
  Bench bench{0};
  const auto cell = bench.put(Content{std::byte{7}});
  const auto replay = memory::cuda::capture(*bench.stream, [&] { bench.stream->fill_zero(cell.data(), 1); });
  bench.stream->synchronize();
  EXPECT_THAT(bench.get(cell), ElementsAre(std::byte{7}));
  replay();
  bench.stream->synchronize();
  EXPECT_THAT(bench.get(cell), ElementsAre(std::byte{0}));
  bench.allocations.clear();
  expect_misuse(gpus, "not within an allocation", replay);
}

TEST(Double, RejectsWhatACaptureForbids) {
  Gpus gpus;
  Bench bench{0};
  const auto other = bench.backend->make_stream("other");
  const std::function<void()> calls[] = {[&] { bench.allocate(1); }, [&] { bench.stream->record(); },
                                         [&] { bench.stream->synchronize(); }, [&] { other->synchronize(); }};
  for (const auto& call : calls)
    expect_misuse(gpus, "during a capture", [&] { memory::cuda::capture(*bench.stream, call); });
  bench.stream->synchronize();
}

TEST(Double, CountsLeaks) {
  const Gpus gpus;
  {
    Bench bench{0};
    bench.allocate(1);
    bench.allocate(1);
    EXPECT_THAT(gpus.leaks(), ElementsAre("2 allocations", "1 stream"));
  }
  EXPECT_THAT(gpus.leaks(), ElementsAre());
}

TEST(Double, FailsTheTestThatLeavesAMisuseUnseen) {
  const auto careless = [] {
    const Gpus gpus;
    cudaSetDevice(9);
  };
  EXPECT_NONFATAL_FAILURE(careless(), "there is no such GPU");
}

/// Two connected ranks, both driven by the test's thread.
struct Pair {
  struct End {
    End(int gpu, const ncclUniqueId& id) : bench(gpu), communicator(std::in_place, id, gpu, 2) {}

    Bench bench;
    std::span<std::byte> buffer = bench.allocate(16);
    std::optional<Communicator> communicator;
  };

  Pair() {
    until([&] { return ends[0].communicator->ready() && ends[1].communicator->ready(); });
    for (const int gpu : {0, 1}) {
      End& end = use(gpu);
      end.communicator->enqueue(std::array{transfer(gpu, Direction::send), transfer(gpu, Direction::receive)},
                                *end.bench.stream);
    }
    until(
        [&] { return std::ranges::count_if(ends, [](End& end) { return end.communicator->ready(); }) == 2; });
    for (End& end : ends) end.bench.stream->synchronize();
  }

  End& use(int gpu) {
    ends.at(gpu).bench.backend->activate();
    return ends.at(gpu);
  }

  Communicator::Transfer transfer(int gpu, Direction direction, std::size_t size = 8) {
    return {direction, 1 - gpu, ends.at(gpu).buffer.subspan(direction == Direction::send ? 0 : 8, size)};
  }

  void post(int gpu, Direction direction, std::size_t size = 8) {
    End& end = use(gpu);
    start(*end.communicator, {transfer(gpu, direction, size)}, *end.bench.stream);
  }

  ncclUniqueId id = Communicator::make_id();
  std::array<End, 2> ends{End{0, id}, End{1, id}};
};

TEST(Double, DeadlocksWhenBothRanksSendFirst) {
  Gpus gpus{{.patience = 1ms}};
  Pair pair;
  for (const Direction direction : {Direction::send, Direction::receive}) {
    for (const int gpu : {0, 1}) pair.post(gpu, direction);
  }
  expect_misuse(gpus, "deadlock", [&] { pair.use(0).bench.stream->synchronize(); });
}

TEST(Double, HoldsOtherStreamsBehindAParkedTransferOnlyWithOneQueue) {
  for (const bool one_queue : {false, true}) {
    const Gpus gpus{{.one_queue = one_queue}};
    Pair pair;
    const auto other = pair.use(0).bench.backend->make_stream("other");
    pair.post(0, Direction::receive);
    other->notify([] {});
    for (int poll = 0; poll < 100; ++poll) other->poll();
    EXPECT_EQ(other->poll(), one_queue);
    pair.post(1, Direction::send);
  }
}

TEST(Double, FailsBothRanksWhenCountsDiffer) {
  Gpus gpus;
  Pair pair;
  pair.post(0, Direction::send, 4);
  pair.post(1, Direction::receive, 8);
  EXPECT_THAT(error_of([&] { finish(*pair.ends[1].communicator, *pair.ends[1].bench.stream); }),
              HasSubstr("invalid usage"));
  EXPECT_THAT(error_of([&] { pair.ends[0].communicator->ready(); }), HasSubstr("invalid usage"));
  EXPECT_THAT(gpus.take_misuses(), ElementsAre("a send of 4 bytes meets a receive of 8"));
}

TEST(Double, RejectsWhatSynchronizesWhileATransferIsParked) {
  Gpus gpus;
  Pair pair;
  pair.post(0, Direction::send);
  Bench& bench = pair.use(0).bench;
  const auto library = kernels::open_library(*bench.backend, *bench.stream);
  expect_misuse(gpus, "allocating on cuda:0", [&] { bench.allocate(1); });
  expect_misuse(gpus, "allocating on cuda:0", [&] { bench.backend->allocate_staging(Bytes{1}); });
  expect_misuse(gpus, "freeing on cuda:0",
                [&] { memory::cuda::check(cudaFree(pair.ends[0].buffer.data()), "free"); });
  expect_misuse(gpus, "loading a kernel",
                [&] { library->prepare({kernels::Iota{}, {}, {ElementType::int8, {4}}}); });
  pair.post(1, Direction::receive);
}

TEST(Double, RejectsACallWhileTheLastIsInProgress) {
  Gpus gpus;
  Bench bench{0};
  const Communicator::Transfer send{Direction::send, 1, bench.allocate(8)};
  Communicator alone{Communicator::make_id(), 0, 2};
  EXPECT_FALSE(alone.ready());
  expect_misuse(gpus, "in progress", [&] { alone.enqueue({&send, 1}, *bench.stream); });
}

TEST(Double, RejectsALibraryKernelThatWasNotLoadedAhead) {
  Gpus gpus;
  Bench bench{0};
  const TensorType type{ElementType::float32, {2, 2}};
  const kernels::Operand matrix = kernels::Operand::dense(type);
  const auto cublas = kernels::cuda::open_cublas(memory::cuda::handle_of(*bench.stream));
  const auto core = cublas->prepare(
      *kernels::cuda::product_library_call({kernels::MatMul{}, {matrix, matrix}, type}, false));
  const std::array inputs{bench.allocate(16).data(), bench.allocate(16).data()};
  expect_misuse(gpus, "has to load its kernel",
                [&] { core->launch({inputs, bench.allocate(16).data(), bench.allocate(4096).data()}); });
}

TEST(Double, RejectsKernelArgumentsThatAGpuCouldNotUse) {
  Gpus gpus;
  Bench bench{0};
  const auto library = kernels::open_library(*bench.backend, *bench.stream);
  const TensorType type{ElementType::int64, {4}};
  const kernels::Operand vector = kernels::Operand::dense(type);
  const auto gather = library->prepare({kernels::Gather{}, {vector, vector}, type});
  std::byte* memory = bench.allocate(64).data();
  std::byte* output = bench.allocate(32).data();
  kernels::Fault unpinned;
  const auto launch_at = [&](std::size_t offset) {
    return [&, offset] { gather->launch({std::array{memory, memory + offset}, output, nullptr, &unpinned}); };
  };
  expect_misuse(gpus, "misaligned", launch_at(4));
  expect_misuse(gpus, "not within an allocation", launch_at(40));
  expect_misuse(gpus, "not in staging memory", launch_at(32));
}

}  // namespace
}  // namespace troupe::gpu_tests
