#include "kernels/kernel.h"

#include "base/errors.h"
#include "kernels/cuda/library.h"
#include "kernels/host/library.h"
#include "kernels/routine.h"
#include "memory/cuda/gpus.h"
#include "memory/host_backend.h"

namespace troupe::kernels {

std::unique_ptr<Library> open_library(memory::Backend& backend, memory::Stream& stream) {
  const Device& device = backend.device();
  if (device.kind == DeviceKind::cuda) {
    return with_routines(cuda::open_library(backend, stream), {device, memory::cuda::native_handle(stream)});
  }
  return with_routines(std::make_unique<host::HostLibrary>(host::Threads{device.threads}), {device});
}

Bytes workspace_bytes(const Device& device, const Call& call) {
  if (call.routine) return call.routine->workspace;
  if (device.kind == DeviceKind::cuda) return cuda::workspace_bytes(call);
  return host::workspace_bytes(call, host::Threads{device.threads});
}

Tensor evaluate(const Call& call, std::span<std::byte* const> inputs) {
  const host::Threads alone{1};
  Tensor output{call.output};
  const memory::Allocation workspace = memory::HostBackend::allocate_host(host::workspace_bytes(call, alone));
  Fault fault;
  host::HostLibrary{alone}.prepare(call)->launch({inputs, output.bytes().data(), workspace.get(), &fault});
  if (fault.raised != 0) refuse("index {} is out of range for an axis of size {}", fault.index, fault.size);
  return output;
}

}  // namespace troupe::kernels
