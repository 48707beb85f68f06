#include "memory/cuda/capture.h"

#include <utility>

#include "memory/cuda/gpu_stream.h"
#include "memory/cuda/replay.h"

namespace troupe::memory::cuda {

Capture::Capture(cudaStream_t stream, cudaStreamCaptureMode mode) : stream_(stream) {
  check(cudaStreamBeginCapture(stream, mode), "capture a stream");
}

Capture::~Capture() {
  if (stream_ == nullptr) return;
  cudaGraph_t graph = nullptr;
  if (cudaStreamEndCapture(stream_, &graph) == cudaSuccess) cudaGraphDestroy(graph);
  cudaGetLastError();
}

Capture::Graph Capture::finish() {
  cudaGraph_t graph = nullptr;
  check(cudaStreamEndCapture(std::exchange(stream_, nullptr), &graph), "capture a stream");
  return Graph{graph};
}

Stream::Task capture(Stream& stream, const std::function<void()>& enqueue) {
  cudaStream_t handle = handle_of(stream);
  // The global mode would forbid other GPUs' threads to allocate, and the relaxed one would let this thread.
  Capture capturing{handle, cudaStreamCaptureModeThreadLocal};
  enqueue();
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiateWithFlags(&executable, capturing.finish().get(), 0), "make a graph");
  return [handle, owner = std::shared_ptr<CUgraphExec_st>{executable, Destroyer<cudaGraphExecDestroy>{}}] {
    check(cudaGraphLaunch(owner.get(), handle), "launch a graph");
  };
}

}  // namespace troupe::memory::cuda
