#pragma once

#include "pipeline/serve/request.h"
#include "troupe/pipeline.h"

namespace troupe::pipeline {

/// Where a request's outputs go. They never lie in a device's planned memory, so holding them stalls nothing.
class Results {
 public:
  /// `buffers` are the caller's own.
  explicit Results(Tensors buffers) : buffers_(std::move(buffers)) {}

  /// Throws Refusal for a buffer that suits no output.
  OutputSinks open(const io::TensorTypes& types);

  /// Calls back once, and keeps nothing.
  void deliver(std::exception_ptr error, const Pipeline::Callback& callback);

 private:
  Tensors finish();

  Tensors buffers_;
  Tensors outputs_;  ///< On the host.
};

}  // namespace troupe::pipeline
