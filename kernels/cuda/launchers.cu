#include "kernels/cuda/grids.cuh"
#include "kernels/cuda/launchers.h"
#include "kernels/portable/launch.h"
#include "memory/cuda/runtime.h"

namespace troupe::kernels::cuda {

template <class T>
inline constexpr int resident_blocks_min<portable::Items<portable::PoolWork, T>> = 1;
template <class T>
inline constexpr int resident_blocks_min<portable::Items<portable::ConvolutionWork, T>> = 1;
template <class T>
inline constexpr int resident_blocks_min<portable::Items<portable::ScatterWork, T>> = 1;

namespace {

using memory::cuda::check;

struct GpuLauncher {
  cudaStream_t stream = nullptr;
  bool only_loads = false;

  /// About what an A100 or an H100 keeps resident.
  std::int64_t breadth() const { return 1 << 18; }

  template <class Item>
  void map(std::int64_t count, const Item& item) const {
    start(reinterpret_cast<const void*>(apply_items<Item>), item_grid(count), count, &item);
  }

  template <class Row>
  void rows(std::int64_t count, std::int64_t length, const Row& row) const {
    start(reinterpret_cast<const void*>(apply_rows<Row>), row_grid(count, length), count, &row);
  }

  void start(const void* kernel, Grid grid, std::int64_t count, const void* functor) const {
    if (only_loads) {
      cudaFuncAttributes attributes;
      check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
    } else {
      void* arguments[] = {&count, const_cast<void*>(functor)};
      check(cudaLaunchKernel(kernel, grid.blocks, grid.threads, arguments, 0, stream), "launch a kernel");
    }
  }
};

}  // namespace

std::unique_ptr<Kernel> prepare_portable(const Call& call, cudaStream_t stream, portable::Width width) {
  // An output apart from the inputs, so that no step is skipped as done in place.
  std::byte output{};
  portable::prepare(GpuLauncher{.only_loads = true}, call, width)->launch({.output = &output});
  return portable::prepare(GpuLauncher{.stream = stream}, call, width);
}

}  // namespace troupe::kernels::cuda
