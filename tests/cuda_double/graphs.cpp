// Stream capture and graphs. A graph holds the calls that were made, with the values that they were given,
// and makes them again at each launch. So memory that has been freed or moved since is a misuse then.
#include "cuda_double/machine.h"

using namespace troupe::cuda_double;

struct CUgraph_st {
  int gpu = 0;
  std::vector<Launch> launches;
  bool allocates = false;
};

struct CUgraphExec_st {
  CUgraph_st graph;
  bool is_uploaded = false;
};

namespace {

cudaError_t serve_graphs(const auto& body) { return Machine::serve(cudaErrorUnknown, body); }

}  // namespace

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return serve_graphs([&](Machine& machine) {
    machine.require_current(stream);
    require(mode != cudaStreamCaptureModeGlobal, "a global capture forbids the calls of other threads");
    require(!stream->capture, "the stream is capturing already");
    stream->capture = {.thread = std::this_thread::get_id(),
                       .is_relaxed = mode == cudaStreamCaptureModeRelaxed};
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  return serve_graphs([&](Machine& machine) {
    require(stream->capture.has_value(), "the stream is not capturing");
    Recording recording = *std::exchange(stream->capture, std::nullopt);
    require(recording.is_relaxed || recording.thread == std::this_thread::get_id(),
            "a capture ends on another thread than it began on");
    *pGraph = nullptr;
    if (recording.is_invalidated) return cudaErrorStreamCaptureInvalidated;
    *pGraph =
        machine.create("graph", CUgraph_st{stream->gpu, std::move(recording.launches), recording.allocates});
    return cudaSuccess;
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return serve_graphs([&](Machine& machine) { machine.destroy("graph", graph); });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* pGraphExec, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  return serve_graphs([&](Machine& machine) {
    require(graph->gpu == machine.current(), "the graph is not of the current GPU");
    require(!graph->allocates, "the double has no memory pool");
    machine.may_synchronize("making a graph");
    if (machine.fails(Call::instantiate)) return cudaErrorMemoryAllocation;
    *pGraphExec = machine.create("executable graph", CUgraphExec_st{*graph});
    return cudaSuccess;
  });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
  return serve_graphs([&](Machine& machine) {
    const int gpu = graphExec->graph.gpu;
    machine.destroy("executable graph", graphExec);
    machine.settle(gpu, "destroying a graph");
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  return serve_graphs([&](Machine& machine) {
    machine.require_current(stream);
    machine.forbid_capturing(stream, "launching a graph");
    require(graphExec->graph.gpu == stream->gpu, "the graph is not of the stream's GPU");
    if (!std::exchange(graphExec->is_uploaded, true)) machine.may_synchronize("uploading a graph");
    if (machine.fails(Call::replay)) throw Rejection{"the launch failed on request", false};
    ++machine.load.launches;
    for (const Launch& launch : graphExec->graph.launches) launch(stream);
  });
}

// In a graph that is never launched, an allocation is an address with no memory behind it.
cudaError_t cudaMallocAsync(void** devPtr, size_t size, cudaStream_t hStream) {
  return serve_graphs([&](Machine& /*machine*/) {
    require(hStream->capture && size > 0, "the double has no memory pool");
    hStream->capture->allocates = true;
    *devPtr = reinterpret_cast<void*>(std::uintptr_t{1} << 56U);  // NOLINT(performance-no-int-to-ptr)
  });
}

cudaError_t cudaFreeAsync(void* /*devPtr*/, cudaStream_t hStream) {
  return serve_graphs(
      [&](Machine& /*machine*/) { require(hStream->capture.has_value(), "the double has no memory pool"); });
}
