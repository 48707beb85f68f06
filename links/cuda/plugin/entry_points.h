#pragma once

#include "kernels/cuda/library.h"
#include "links/cuda/clique.h"
#include "memory/cuda/gpus.h"
#include "memory/cuda/replay.h"

// The shared library loads the CUDA back end only when it looks for a GPU, and so needs none of NVIDIA's
// libraries until then.
namespace troupe::links::cuda {

struct EntryPoints {
  decltype(&memory::cuda::count_gpus) count_gpus;
  decltype(&memory::cuda::describe_gpu) describe_gpu;
  decltype(&memory::cuda::open_gpu) open_gpu;
  decltype(&memory::cuda::native_handle) native_handle;
  decltype(&memory::cuda::capture) capture;
  decltype(&memory::cuda::copy_after) copy_after;
  decltype(&memory::cuda::copy_from_peer) copy_from_peer;
  decltype(&kernels::cuda::open_library) open_library;
  decltype(&links::cuda::make_clique) make_clique;
};

/// All that the plug-in exports.
extern "C" const EntryPoints troupe_cuda_entry_points;

}  // namespace troupe::links::cuda
