#pragma once

#include <memory>

#include "kernels/contracts.h"
#include "kernels/host/threads.h"
#include "kernels/host/vectors.h"
#include "kernels/kernel.h"

namespace troupe::kernels::host {

/// Making one is cheap, since planning does it to learn the workspace. Slow work belongs in `compile`.
class TunedKernel : public Kernel {
 public:
  explicit TunedKernel(Threads threads) : threads_(threads) {}

  virtual Bytes workspace() const { return {}; }
  virtual void compile() {}

 protected:
  Threads threads_;
  const Vectors& vectors_ = best_vectors();
};

// Each takes a call of its own primitives with an output that is not empty, and gives null if it has no
// kernel for it. But for elementwise calls, moves, sampling and an IntegerMatMul, the output is of a type
// that `is_single`.

std::unique_ptr<TunedKernel> tune_elementwise(const Call& call, Threads threads);
std::unique_ptr<TunedKernel> tune_update(const Call& call, Threads threads);

/// Pad, Concat, Gather, Scatter, and a Cast to the same type.
std::unique_ptr<TunedKernel> tune_move(const Call& call, Threads threads);

/// Attention and its gradient.
std::unique_ptr<TunedKernel> tune_attention(const Call& call, Threads threads);

/// StorePages and PagedAttention.
std::unique_ptr<TunedKernel> tune_pages(const Call& call, Threads threads);

/// Softmax, Normalize, LogLikelihood and their gradients.
std::unique_ptr<TunedKernel> tune_rows(const Call& call, Threads threads);
std::unique_ptr<TunedKernel> tune_reduce(const Call& call, Threads threads);
std::unique_ptr<TunedKernel> tune_dequantize(const Call& call, Threads threads);
std::unique_ptr<TunedKernel> tune_grouped_product(const Call& call, Threads threads);
std::unique_ptr<TunedKernel> tune_quantized_product(const Call& call, Threads threads);
std::unique_ptr<TunedKernel> tune_sampling(const Call& call, Threads threads);
std::unique_ptr<TunedKernel> tune_pool(const Call& call, Threads threads);
std::unique_ptr<TunedKernel> tune_convolution(const Call& call, Threads threads);

/// A MatMul, or a whole IntegerMatMul. `is_packed` says that the right operand was packed ahead.
std::unique_ptr<TunedKernel> tune_product(const Call& call, Threads threads, bool is_packed);

/// An IntegerMatMul, or a MatMul of bfloat16, of some depth.
std::unique_ptr<TunedKernel> tune_word_product(const Call& call, Threads threads, const WordUnit& unit);

/// The commonest forward convolutions. Unlike the others, these fuse the epilogue.
std::unique_ptr<TunedKernel> tune_plain_convolution(const Call& call, Threads threads);

}  // namespace troupe::kernels::host
