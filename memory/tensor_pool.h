#pragma once

#include <memory>

#include "troupe/tensor.h"

namespace troupe::memory {

/// Makes host tensors in the memory of earlier ones of the same size, since the kernel would clear fresh
/// pages. For each size it keeps as many as were ever in use at once. Copies share the pool, and any thread
/// may use it.
class TensorPool {
 public:
  TensorPool();

  /// Its elements start undefined, and it may outlive the pool.
  Tensor make(TensorType type) const;

 private:
  struct Spares;

  std::shared_ptr<Spares> spares_;
};

}  // namespace troupe::memory
