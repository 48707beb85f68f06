#include "memory/host_backend.h"

#include <sys/mman.h>

#include <cstdlib>

#include "base/errors.h"
#include "memory/cuda/gpus.h"
#include "memory/host_stream.h"

namespace troupe::memory {

std::unique_ptr<Stream> HostBackend::make_stream(const std::string& name) {
  return std::make_unique<HostStream>(name);
}

Allocation HostBackend::allocate_host(Bytes bytes) {
  if (bytes == Bytes{}) return nullptr;
  // Huge pages spare matrix products most of their TLB misses.
  constexpr Bytes huge_page = 2_MiB;
  const bool huge = bytes >= huge_page;
  void* data = nullptr;
  if (posix_memalign(&data, huge ? huge_page.count() : alignment, bytes.count()) != 0) {
    fail("the host could not allocate {}", to_string(bytes));
  }
  if (huge) madvise(data, bytes.count(), MADV_HUGEPAGE);
  return {static_cast<std::byte*>(data), [](std::byte* memory) { std::free(memory); }};
}

std::unique_ptr<Backend> open_backend(const Device& device) {
  if (device.kind == DeviceKind::cuda) return cuda::open_gpu(device);
  return std::make_unique<HostBackend>(device);
}

}  // namespace troupe::memory
