// The part of the CUDA runtime that troupe calls. Parameters keep the names that NVIDIA's headers give them.
#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "cuda_double/machine.h"

using namespace troupe::cuda_double;

struct CUevent_st {
  int gpu = 0;
  Mark mark;
  std::shared_ptr<std::chrono::steady_clock::time_point> time;  ///< Null if timing is disabled.
};

namespace {

cudaError_t serve_runtime(const auto& body) { return Machine::serve(cudaErrorUnknown, body); }

Gpu& gpu_for_allocation(Machine& machine) {
  machine.may_synchronize("allocating");
  return machine.gpu(machine.current());
}

/// Finds the GPU that made an allocation, and finishes its work.
Gpu& gpu_for_freeing(Machine& machine, const std::function<bool(const Gpu&)>& owns) {
  const auto owner = std::ranges::find_if(machine.gpus(), owns);
  require(owner != machine.gpus().end(), "freeing what is not an allocation of that kind");
  ++machine.counts[Call::synchronize];
  machine.settle(static_cast<int>(owner - machine.gpus().begin()), "freeing");
  return *owner;
}

}  // namespace

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  if (error == cudaErrorNoDevice) return "no CUDA-capable device is detected";
  return Machine::last_rejection.c_str();
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* driverVersion) {
  *driverVersion = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  return Machine::serve(cudaErrorNoDevice, [&](Machine& machine) {
    *count = machine.options().count;
    return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
  });
}

cudaError_t cudaSetDevice(int device) {
  return serve_runtime([&](Machine& machine) { machine.select(device); });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  return serve_runtime([&](Machine& machine) {
    machine.require_working(device);
    *prop = {.name = "test double"};
  });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return serve_runtime([&](Machine& machine) {
    *total = machine.options().memory.count();
    *free = *total - machine.gpu(machine.current()).memory.used();
  });
}

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  return serve_runtime([&](Machine& machine) {
    Gpu& gpu = gpu_for_allocation(machine);
    *devPtr = machine.fails(Call::allocate) ? nullptr : gpu.memory.allocate(size);
    if (*devPtr == nullptr) return cudaErrorMemoryAllocation;
    ++machine.alive["allocation"];
    return cudaSuccess;
  });
}

cudaError_t cudaFree(void* devPtr) {
  return serve_runtime([start = static_cast<std::byte*>(devPtr)](Machine& machine) {
    Gpu& gpu = gpu_for_freeing(machine, [&](const Gpu& any) { return any.memory.blocks().contains(start); });
    --machine.alive["allocation"];
    require(gpu.memory.free(start), "a kernel wrote outside an allocation");
  });
}

cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned int /*flags*/) {
  return serve_runtime([&](Machine& machine) {
    Gpu& gpu = gpu_for_allocation(machine);
    if (machine.fails(Call::pin) || posix_memalign(pHost, 256, size) != 0) return cudaErrorMemoryAllocation;
    gpu.pinned.emplace(static_cast<std::byte*>(std::memset(*pHost, garbage, size)), size);
    ++machine.alive["pinned allocation"];
    return cudaSuccess;
  });
}

cudaError_t cudaFreeHost(void* ptr) {
  return serve_runtime([start = static_cast<std::byte*>(ptr)](Machine& machine) {
    gpu_for_freeing(machine, [&](const Gpu& any) { return any.pinned.contains(start); }).pinned.erase(start);
    --machine.alive["pinned allocation"];
    std::free(start);
  });
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return serve_runtime([&](Machine& machine) {
    machine.require_current(stream);
    require(kind == cudaMemcpyDefault, "the double infers the direction of a copy");
    require(!Region{dst, count}.overlaps({src, count}), "the two sides of a copy overlap");
    machine.submit(stream, 2 * count, [=, &machine](cudaStream_t target) {
      // A copy from or to pageable memory would make the host wait.
      machine.require_reachable(target, dst, count);
      machine.require_reachable(target, src, count);
      if (machine.fails(Call::copy)) throw Rejection{"the copy failed on request", false};
      machine.enqueue_on_device(target, [=, &machine] {
        machine.note_overlap(target);
        std::memcpy(dst, src, count);
      });
    });
  });
}

cudaError_t cudaMemcpy(void* dst, const void* src, size_t count, cudaMemcpyKind kind) {
  cudaStream_t own = nullptr;
  if (const cudaError_t status = cudaStreamCreateWithFlags(&own, cudaStreamNonBlocking)) return status;
  const cudaError_t status = serve_runtime([&](Machine& machine) {
    require(kind == cudaMemcpyDefault, "the double infers the direction of a copy");
    if (count > 0 && machine.fails(Call::pageable_copy)) throw Rejection{"the copy failed on request", false};
    machine.enqueue_on_device(own, [=] { std::memcpy(dst, src, count); });
    machine.synchronize(own);
  });
  cudaStreamDestroy(own);
  return status;
}

cudaError_t cudaDeviceEnablePeerAccess(int peerDevice, unsigned int /*flags*/) {
  return serve_runtime([&](Machine& machine) {
    require(peerDevice != machine.current(), "a GPU is not its own peer");
    return machine.gpu(machine.current()).peers.insert(peerDevice).second ? cudaSuccess
                                                                          : cudaErrorPeerAccessAlreadyEnabled;
  });
}

cudaError_t cudaMemcpyPeerAsync(void* dst, int dstDevice, const void* src, int srcDevice, size_t count,
                                cudaStream_t stream) {
  return serve_runtime([&](Machine& machine) {
    machine.require_current(stream);
    machine.require_working(srcDevice);
    require(dstDevice == stream->gpu, "the double copies to the stream's GPU");
    machine.require_device_memory(stream, dst, count);
    CUstream_st source{.gpu = srcDevice};
    machine.require_device_memory(&source, src, count);
    if (machine.gpu(dstDevice).peers.contains(srcDevice)) ++machine.counts[Call::peer_copy];
    machine.enqueue(stream, [=, &machine] {
      for (const int gpu : {srcDevice, dstDevice}) machine.gpu(gpu).memory.open();
      std::memcpy(dst, src, count);
      return Progress::finished;
    });
  });
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  return serve_runtime([&](Machine& machine) {
    machine.require_current(stream);
    machine.submit(stream, count, [=, &machine](cudaStream_t target) {
      machine.require_reachable(target, devPtr, count);
      machine.enqueue_on_device(target, [=] { std::memset(devPtr, value, count); });
    });
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned int flags) {
  return serve_runtime([&](Machine& machine) {
    require(flags == cudaStreamNonBlocking, "the stream would wait for the default stream");
    *pStream = machine.create("stream", CUstream_st{.gpu = machine.current()});
    machine.streams.push_back(*pStream);
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return serve_runtime([&](Machine& machine) {
    const bool finished = stream->queue.empty() || machine.gpu(stream->gpu).lost;
    std::erase(machine.streams, stream);
    machine.destroy("stream", stream);
    require(finished, "a stream is destroyed before its work has finished");
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return serve_runtime([&](Machine& machine) {
    if (stream == nullptr) return;  // Only cudaMemcpy uses the default stream, and it leaves nothing there.
    machine.synchronize(stream);
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned int /*flags*/) {
  return serve_runtime([&](Machine& machine) {
    machine.require_current(stream);
    require(event->gpu == stream->gpu, "a stream waits for another GPU's event");
    machine.enqueue(stream,
                    [mark = event->mark] { return mark.reached() ? Progress::finished : Progress::blocked; });
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned int flags) {
  return serve_runtime([&](Machine& machine) {
    *event = machine.create("event", CUevent_st{.gpu = machine.current()});
    if ((flags & cudaEventDisableTiming) == 0)
      (*event)->time = std::make_shared<std::chrono::steady_clock::time_point>();
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return serve_runtime([&](Machine& machine) { machine.destroy("event", event); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return serve_runtime([&](Machine& machine) {
    machine.require_current(stream);
    require(event->gpu == stream->gpu, "an event is recorded on another GPU's stream");
    machine.enqueue(stream, [time = event->time] {
      if (time) *time = std::chrono::steady_clock::now();
      return Progress::finished;
    });
    event->mark = stream->end();
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return serve_runtime([&](Machine& machine) {
    machine.forbid_while_thread_captures("asking about an event");
    if (!event->mark.reached()) machine.dawdle();
    machine.require_working(event->gpu);
    return event->mark.reached() ? cudaSuccess : cudaErrorNotReady;
  });
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  return serve_runtime([&](Machine& /*machine*/) {
    require(start->time && end->time, "timing an event that keeps no time");
    require(start->mark.finished && end->mark.finished, "timing an event that was never recorded");
    require(start->mark.reached() && end->mark.reached(), "timing an event that has not happened");
    *ms = std::chrono::duration<float, std::milli>{*end->time - *start->time}.count();
  });
}
