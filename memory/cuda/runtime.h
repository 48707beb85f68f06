#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <string_view>
#include <type_traits>

namespace troupe::memory::cuda {

/// Throws Error, reading "CUDA could not `action`: why", unless the runtime reported success.
void check(cudaError_t status, std::string_view action);

/// Ignores the status: after a device error every call fails, and that error has been reported already.
template <auto destroy>
struct Destroyer {
  void operator()(auto* handle) const { destroy(handle); }
};

/// Owns a handle of one of NVIDIA's libraries.
template <class Handle, auto destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<destroy>>;

}  // namespace troupe::memory::cuda
