#pragma once

#include "base/immovable.h"
#include "memory/cuda/runtime.h"

namespace troupe::memory::cuda {

/// While it lasts, a stream's work goes into a graph, which is thrown away unless `finish` takes it.
class Capture : Immovable {
 public:
  using Graph = Owned<cudaGraph_t, cudaGraphDestroy>;

  Capture(cudaStream_t stream, cudaStreamCaptureMode mode);
  ~Capture();

  Graph finish();

 private:
  cudaStream_t stream_;  ///< Null once it has finished.
};

}  // namespace troupe::memory::cuda
