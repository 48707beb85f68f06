#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

#include "base/shapes.h"

// The two GPU kernels, which apply the portable items and rows, and the grids that they run on.
namespace troupe::kernels::cuda {

inline constexpr int warp_size = 32;
inline constexpr int block_threads_max = 512;

struct Grid {
  dim3 blocks;
  dim3 threads;
};

/// A kernel loops if there is more work than `blocks_max` blocks take at once.
inline constexpr std::int64_t blocks_max = 1 << 20;

inline Grid item_grid(std::int64_t count) {
  constexpr std::int64_t threads = 256;
  return {dim3(std::min(divide_up(count, threads), blocks_max)), dim3(threads)};
}

/// A team lies along x: a warp, with several in a block, or else a whole block.
inline Grid row_grid(std::int64_t count, std::int64_t length) {
  constexpr std::int64_t values_per_thread = 8;
  const unsigned team = std::bit_floor<unsigned>(
      std::clamp<std::int64_t>(length / values_per_thread, warp_size, block_threads_max));
  const std::int64_t teams = team == warp_size ? 4 : 1;
  return {dim3(std::min(divide_up(count, teams), blocks_max)), dim3(team, teams)};
}

/// The `value` of another thread of this warp. The whole warp calls it.
template <class Value>
__device__ Value value_of_lane(Value value, int lane) {
  std::uint32_t words[sizeof(Value) / sizeof(std::uint32_t)];
  static_assert(sizeof words == sizeof value);
  memcpy(words, &value, sizeof value);
  for (std::uint32_t& word : words) word = __shfl_sync(0xffffffffU, word, lane);
  memcpy(&value, words, sizeof value);
  return value;
}

struct Team {
  template <class Value, class Item, class Join>
  __device__ Value fold(std::int64_t count, Value total, Item item, Join join) const {
    for (std::int64_t i = threadIdx.x; i < count; i += blockDim.x) total = join(total, item(i));

    const int lane = threadIdx.x % warp_size;
    for (int distance = warp_size / 2; distance > 0; distance /= 2) {
      total = join(total, value_of_lane(total, lane ^ distance));
    }
    // Lanes can disagree on the sign of a zero or the bits of a NaN, so one speaks for all.
    if (blockDim.x == warp_size) return value_of_lane(total, 0);

    __shared__ Value by_warp[block_threads_max / warp_size];
    if (lane == 0) by_warp[threadIdx.x / warp_size] = total;
    __syncthreads();
    total = by_warp[0];
    for (unsigned warp = 1; warp < blockDim.x / warp_size; ++warp) total = join(total, by_warp[warp]);
    __syncthreads();  // The next fold writes here again.
    return total;
  }

  template <class Item>
  __device__ void each(std::int64_t count, Item item) const {
    for (std::int64_t i = threadIdx.x; i < count; i += blockDim.x) item(i);
  }

  __device__ void synchronize() const { blockDim.x == warp_size ? __syncwarp() : __syncthreads(); }
};

/// 1 lets a kernel have all the registers that it wants. With 0, ptxas would rather spill a few than run
/// fewer threads at once.
template <class Item>
inline constexpr int resident_blocks_min = 0;

// Without __grid_constant__, each thread would copy the functor in order to index its arrays.

template <class Item>
__global__ void __launch_bounds__(block_threads_max, resident_blocks_min<Item>)
    apply_items(std::int64_t count, const __grid_constant__ Item item) {
  const std::int64_t threads = blockDim.x;
  for (std::int64_t i = blockIdx.x * threads + threadIdx.x; i < count; i += gridDim.x * threads) item(i);
}

template <class Row>
__global__ void __launch_bounds__(block_threads_max)
    apply_rows(std::int64_t count, const __grid_constant__ Row row) {
  const std::int64_t teams = blockDim.y;
  for (std::int64_t i = blockIdx.x * teams + threadIdx.y; i < count; i += gridDim.x * teams) row(Team{}, i);
}

}  // namespace troupe::kernels::cuda
