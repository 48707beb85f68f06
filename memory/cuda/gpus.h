#pragma once

#include <memory>
#include <string>

#include "memory/backend.h"

// What the rest of troupe sees of CUDA. A build without the toolkit has these too, and finds no GPU.
namespace troupe::memory::cuda {

struct GpuCount {
  int count = 0;
  std::string reason;  ///< Why the count is 0, for people.
};

struct GpuDescription {
  std::string name;
  Bytes total;
  Bytes free;
};

GpuCount count_gpus();

/// Creates the GPU's context, and leaves the calling thread's current device as it was.
GpuDescription describe_gpu(int ordinal);

std::unique_ptr<Backend> open_gpu(const Device& device);

/// The cudaStream_t behind a stream of a GPU's Backend.
void* native_handle(Stream& stream);

/// Copies between two GPUs before it returns, by their own link if they have one. `destination` is the
/// current GPU.
void copy_from_peer(int destination, void* to, int source, const void* from, std::size_t bytes);

/// Waits for a cudaStream_t of that GPU, and copies between any two kinds of memory before it returns. Any
/// thread may call it, and keeps its current device.
void copy_after(int ordinal, void* stream, void* destination, const void* source, std::size_t bytes);

}  // namespace troupe::memory::cuda
