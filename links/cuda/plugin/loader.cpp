#include <dlfcn.h>

#include "base/errors.h"
#include "links/cuda/plugin/entry_points.h"

namespace troupe {
namespace {

struct Plugin {
  const links::cuda::EntryPoints* entry_points = nullptr;
  std::string failure;
};

const Plugin& plugin() {
  static const Plugin loaded = []() -> Plugin {
    void* handle = ::dlopen("$ORIGIN/libtroupe_cuda-" TROUPE_VERSION ".so", RTLD_NOW | RTLD_LOCAL);
    const void* found = handle != nullptr ? ::dlsym(handle, "troupe_cuda_entry_points") : nullptr;
    if (found != nullptr) return {static_cast<const links::cuda::EntryPoints*>(found)};
    return {
        nullptr,
        fmt::format(
            "the CUDA back end needs NVIDIA's libraries, which the Python package's extra `cuda` brings: {}",
            ::dlerror())};
  }();
  return loaded;
}

const links::cuda::EntryPoints& back_end() {
  if (plugin().entry_points == nullptr) refuse("{}", plugin().failure);
  return *plugin().entry_points;
}

}  // namespace

namespace memory::cuda {

GpuCount count_gpus() {
  return plugin().entry_points != nullptr ? back_end().count_gpus() : GpuCount{.reason = plugin().failure};
}

GpuDescription describe_gpu(int ordinal) { return back_end().describe_gpu(ordinal); }
std::unique_ptr<Backend> open_gpu(const Device& device) { return back_end().open_gpu(device); }
void* native_handle(Stream& stream) { return back_end().native_handle(stream); }

Stream::Task capture(Stream& stream, const std::function<void()>& enqueue) {
  return back_end().capture(stream, enqueue);
}

void copy_from_peer(int destination, void* to, int source, const void* from, std::size_t bytes) {
  back_end().copy_from_peer(destination, to, source, from, bytes);
}

void copy_after(int ordinal, void* stream, void* destination, const void* source, std::size_t bytes) {
  back_end().copy_after(ordinal, stream, destination, source, bytes);
}

}  // namespace memory::cuda

std::unique_ptr<kernels::Library> kernels::cuda::open_library(memory::Backend& backend,
                                                              memory::Stream& stream) {
  return back_end().open_library(backend, stream);
}

std::unique_ptr<links::cuda::Clique> links::cuda::make_clique(const std::vector<Clique::Route>& routes,
                                                              const std::shared_ptr<Exchange>& exchange) {
  return back_end().make_clique(routes, exchange);
}

}  // namespace troupe
