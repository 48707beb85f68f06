// The source of the two GPU kernels, run with a host thread for each CUDA thread. ThreadSanitizer then sees a
// missing barrier as the race that it is.
#include <gmock/gmock.h>
#include <vector_types.h>

#include <array>
#include <barrier>
#include <deque>
#include <thread>

namespace troupe::kernels::cuda {
namespace {

struct Warp {
  std::barrier<> barrier{32};
  std::array<std::uint32_t, 32> words{};
};

dim3 gridDim;
dim3 blockDim;
thread_local uint3 blockIdx;
thread_local uint3 threadIdx;
thread_local Warp* own_warp;
thread_local std::barrier<>* own_block;

void __syncthreads() { own_block->arrive_and_wait(); }
void __syncwarp() { own_warp->barrier.arrive_and_wait(); }

std::uint32_t __shfl_sync(unsigned /*mask*/, std::uint32_t word, int lane) {
  own_warp->words.at(threadIdx.x % 32) = word;
  own_warp->barrier.arrive_and_wait();
  word = own_warp->words.at(lane);
  own_warp->barrier.arrive_and_wait();
  return word;
}

}  // namespace
}  // namespace troupe::kernels::cuda

// Blocks run one at a time here, so they can all use one static copy of shared memory.
#undef __shared__
#define __shared__ static
#undef __launch_bounds__
#define __launch_bounds__(...)
#include "kernels/cuda/grids.cuh"

namespace troupe::kernels::cuda {
namespace {

void run_grid(Grid grid, const std::function<void()>& kernel) {
  gridDim = grid.blocks;
  blockDim = grid.threads;
  const unsigned size = blockDim.x * blockDim.y;
  std::barrier block(size);
  std::deque<Warp> warps(size / warp_size);
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (unsigned thread = 0; thread < size; ++thread) {
    threads.emplace_back([&, thread] {
      threadIdx = {thread % blockDim.x, thread / blockDim.x, 0};
      own_warp = &warps[thread / warp_size];
      own_block = &block;
      for (blockIdx = {}; blockIdx.x < gridDim.x; ++blockIdx.x) {
        kernel();
        block.arrive_and_wait();
      }
    });
  }
}

TEST(Grids, ApplyEachItemOnceWithFewerBlocksThanNeeded) {
  std::vector<int> visits(1300);
  Grid grid = item_grid(std::ssize(visits));
  EXPECT_EQ(grid.blocks.x, 6);
  grid.blocks.x = 2;
  run_grid(grid, [&] { apply_items(std::ssize(visits), [&](std::int64_t index) { ++visits.at(index); }); });
  EXPECT_THAT(visits, testing::Each(1));
}

TEST(Grids, StayWithinWhatAGpuLaunches) {
  constexpr std::int64_t enormous = std::int64_t{1} << 44;
  EXPECT_LE(item_grid(enormous).blocks.x, INT32_MAX);
  const Grid grid = row_grid(enormous, enormous);
  EXPECT_LE(grid.blocks.x, INT32_MAX);
  EXPECT_EQ(grid.threads.x * grid.threads.y, block_threads_max);
}

struct Sums {
  std::int64_t values;
  std::int64_t ones;
};

/// Row r holds r, r + 1, and so on. Each place is given the sum of the row, as found by two folds.
void expect_rows_folded(std::int64_t rows, std::int64_t length, unsigned team_size) {
  std::vector<std::int64_t> totals(rows * length);
  const auto row = [&](const Team& team, std::int64_t index) {
    const auto fold_from = [&](std::int64_t first) {
      return team.fold(
          length, Sums{}, [&](std::int64_t i) { return Sums{first + i, 1}; },
          [](Sums a, Sums b) { return Sums{a.values + b.values, a.ones + b.ones}; });
    };
    const std::int64_t from_zero = fold_from(0).values;
    const std::int64_t count = fold_from(7).ones;
    team.each(length, [&](std::int64_t i) { totals.at(index * length + i) += from_zero + index * count; });
  };
  Grid grid = row_grid(rows, length);
  ASSERT_EQ(grid.threads.x, team_size);
  grid.blocks.x = std::min(grid.blocks.x, 2U);
  run_grid(grid, [&] { apply_rows(rows, row); });
  for (std::int64_t place = 0; place < rows * length; ++place) {
    ASSERT_EQ(totals[place], length * (length - 1) / 2 + place / length * length) << length << " " << place;
  }
}

TEST(Grids, GiveEveryMemberOfATeamTheWholeFold) {
  expect_rows_folded(9, 45, 32);
  expect_rows_folded(1, 3, 32);
  expect_rows_folded(3, 777, 64);
  expect_rows_folded(1, 1100, 128);
}

TEST(Grids, LetMembersReadEachOthersStoresOnceTheyHaveSynchronized) {
  for (const std::int64_t length : {40, 600}) {
    std::vector<std::int64_t> stored(4 * length);
    std::vector<std::int64_t> reversed(stored.size());
    const auto row = [&](const Team& team, std::int64_t index) {
      team.each(length, [&](std::int64_t i) { stored.at(index * length + i) = i; });
      team.synchronize();
      team.each(length, [&](std::int64_t i) {
        reversed.at(index * length + i) = stored.at((index + 1) * length - 1 - i);
      });
    };
    run_grid(row_grid(4, length), [&] { apply_rows(4, row); });
    for (std::int64_t place = 0; place < std::ssize(stored); ++place)
      ASSERT_EQ(reversed[place], length - 1 - place % length);
  }
}

}  // namespace
}  // namespace troupe::kernels::cuda
