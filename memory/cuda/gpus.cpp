#include "memory/cuda/gpus.h"

#include <algorithm>
#include <array>
#include <future>

#include "base/errors.h"
#include "base/text.h"
#include "memory/cuda/gpu_stream.h"

namespace troupe::memory::cuda {
namespace {

void select_gpu(int ordinal) { check(cudaSetDevice(ordinal), fmt::format("use cuda:{}", ordinal)); }

void require_gpu(int ordinal) {
  const GpuCount found = count_gpus();
  if (found.count == 0) refuse("there is no cuda:{}: {}", ordinal, found.reason);
  if (ordinal < 0 || ordinal >= found.count) {
    refuse("there is no cuda:{}: CUDA sees {}", ordinal, counted(found.count, "GPU"));
  }
}

Allocation allocate_pinned(Bytes bytes) {
  if (bytes == Bytes{}) return nullptr;
  void* data = nullptr;
  // With unified addressing, kernels reach mapped memory by the host's own pointer.
  check(cudaHostAlloc(&data, bytes.count(), cudaHostAllocMapped),
        fmt::format("pin {} of host memory", to_string(bytes)));
  return {static_cast<std::byte*>(data), Destroyer<cudaFreeHost>{}};
}

/// Moves tensors through two pinned buffers in turn, so that the host works on one part while the GPU copies
/// the other.
class DoubleBuffer {
 public:
  void upload(std::span<std::byte> destination, const ByteSource& source) {
    for (std::size_t offset = 0; offset < destination.size(); offset += part_bytes) {
      const auto [stream, part] = half_at(offset, destination.size());
      stream.synchronize();
      source(offset, part);
      stream.copy(&destination[offset], part.data(), part.size());
    }
    for (Half& half : halves_) half.stream.synchronize();
  }

  void download(std::span<const std::byte> source, const ByteSink& sink) {
    const auto fetch = [&](std::size_t offset) {
      if (offset >= source.size()) return;
      const auto [stream, part] = half_at(offset, source.size());
      stream.copy(part.data(), &source[offset], part.size());
    };
    fetch(0);
    for (std::size_t offset = 0; offset < source.size(); offset += part_bytes) {
      fetch(offset + part_bytes);
      const auto [stream, part] = half_at(offset, source.size());
      stream.synchronize();
      sink(offset, part);
    }
  }

 private:
  static constexpr std::size_t part_bytes = (2_MiB).count();

  struct Half {
    Allocation buffer = allocate_pinned(Bytes{part_bytes});
    GpuStream stream{"load and save"};
  };

  std::pair<Stream&, std::span<std::byte>> half_at(std::size_t offset, std::size_t total) {
    Half& half = halves_[offset / part_bytes % halves_.size()];
    return {half.stream, {half.buffer.get(), std::min(part_bytes, total - offset)}};
  }

  std::array<Half, 2> halves_;
};

class GpuBackend final : public Backend {
 public:
  using Backend::Backend;

  void activate() override { select_gpu(device().ordinal); }

  Allocation allocate(Bytes bytes) override {
    if (bytes == Bytes{}) return nullptr;
    void* data = nullptr;
    check(cudaMalloc(&data, bytes.count()),
          fmt::format("allocate {} on {}", to_string(bytes), to_string(device())));
    return {static_cast<std::byte*>(data), Destroyer<cudaFree>{}};
  }

  Allocation allocate_staging(Bytes bytes) override { return allocate_pinned(bytes); }

  void upload(std::span<std::byte> destination, const ByteSource& source) override {
    with_double_buffer([&](DoubleBuffer& buffer) { buffer.upload(destination, source); });
  }

  void download(std::span<const std::byte> source, const ByteSink& sink) override {
    with_double_buffer([&](DoubleBuffer& buffer) { buffer.download(source, sink); });
  }

  std::unique_ptr<Stream> make_stream(const std::string& name) override {
    return std::make_unique<GpuStream>(name);
  }

 private:
  /// If `use` throws, the double buffer is destroyed, which waits for its copies. Otherwise it is kept, since
  /// pinning memory takes longer than moving most tensors.
  void with_double_buffer(const auto& use) {
    std::unique_ptr<DoubleBuffer> buffer =
        double_buffer_ ? std::move(double_buffer_) : std::make_unique<DoubleBuffer>();
    use(*buffer);
    double_buffer_ = std::move(buffer);
  }

  std::unique_ptr<DoubleBuffer> double_buffer_;
};

}  // namespace

GpuCount count_gpus() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return {.count = count};
  cudaGetLastError();
  // The runtime calls a missing driver an insufficient one.
  int driver_version = 0;
  cudaDriverGetVersion(&driver_version);
  return {.reason = driver_version == 0 ? "no NVIDIA driver is installed" : cudaGetErrorString(status)};
}

GpuDescription describe_gpu(int ordinal) {
  require_gpu(ordinal);
  const auto describe = [ordinal] {
    select_gpu(ordinal);
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, ordinal), "describe a GPU");
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "measure a GPU's memory");
    return GpuDescription{properties.name, Bytes{total}, Bytes{free}};
  };
  // Switching this thread back afterwards would create a context on cuda:0, which may be someone else's.
  return std::async(std::launch::async, describe).get();
}

std::unique_ptr<Backend> open_gpu(const Device& device) {
  require_gpu(device.ordinal);
  auto backend = std::make_unique<GpuBackend>(device);
  backend->activate();
  return backend;
}

void* native_handle(Stream& stream) { return handle_of(stream); }

void copy_from_peer(int destination, void* to, int source, const void* from, std::size_t bytes) {
  // It fails if it has been done before, or if there is no link, and then the driver goes by way of the host.
  if (source != destination && cudaDeviceEnablePeerAccess(source, 0) != cudaSuccess) cudaGetLastError();
  GpuStream stream{"move state"};
  check(cudaMemcpyPeerAsync(to, destination, from, source, bytes, stream.handle()), "copy from another GPU");
  stream.synchronize();
}

void copy_after(int ordinal, void* stream, void* destination, const void* source, std::size_t bytes) {
  require_gpu(ordinal);
  const auto copy = [=] {
    select_gpu(ordinal);
    check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "wait for a tensor's stream");
    check(cudaMemcpy(destination, source, bytes, cudaMemcpyDefault), "copy a tensor");
    // A copy to the GPU may still be on its way when cudaMemcpy returns.
    check(cudaStreamSynchronize(nullptr), "finish copying a tensor");
  };
  std::async(std::launch::async, copy).get();
}

}  // namespace troupe::memory::cuda
