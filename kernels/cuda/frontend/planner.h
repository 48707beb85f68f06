#pragma once

#include <cudnn.h>

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/cuda/library_calls/library_call.h"

namespace cudnn_frontend {
class DeviceProperties;
class KernelCache;
namespace graph {
class Graph;
}  // namespace graph
}  // namespace cudnn_frontend

namespace troupe::kernels::cuda {

/// A library call's core, ready for cuDNN to run.
struct CudnnPlan {
  std::shared_ptr<cudnn_frontend::graph::Graph> graph;  ///< Null if cuDNN declines.
  std::string objection;                                ///< Why it does.
  std::vector<Place> places;                            ///< Of the graph's tensors, whose ids start at 1.
  Bytes workspace;
};

/// Has cuDNN choose and compile kernels for attention and convolutions.
class CudnnPlanner {
 public:
  explicit CudnnPlanner(cudnnHandle_t handle) : handle_(handle) {}

  /// For a GPU that need not exist, from cuDNN's JSON for its properties. An H100's `architecture` is 90.
  CudnnPlanner(std::string_view properties, int architecture);

  /// The heuristics' first plan that fits the library call's workspace. Nothing is timed, so every run
  /// chooses alike.
  CudnnPlan plan(const LibraryCall& library_call);

 private:
  std::shared_ptr<cudnn_frontend::KernelCache> cache_for(const Shape& key);
  CudnnPlan build(const LibraryCall& library_call,
                  const std::shared_ptr<cudnn_frontend::KernelCache>& cache) const;

  cudnnHandle_t handle_ = nullptr;
  std::shared_ptr<cudnn_frontend::DeviceProperties> properties_;
  int architecture_ = 0;
  std::map<Shape, std::shared_ptr<cudnn_frontend::KernelCache>> caches_;
};

}  // namespace troupe::kernels::cuda
