#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/immovable.h"
#include "kernels/primitives.h"
#include "memory/backend.h"
#include "troupe/tensor.h"

namespace troupe::memory {
class SpareThread;
}  // namespace troupe::memory

namespace troupe::kernels {

/// What the widest accesses of a GPU need, and with them the fastest kernels of cuBLASLt and cuDNN.
inline constexpr std::size_t vector_alignment = 16;

/// How an input lies in memory, around its first element.
struct Operand {
  ElementType element = ElementType::float32;
  Shape shape;
  Strides strides;
  bool is_aligned = false;  ///< Promises that the first element lies at a multiple of `vector_alignment`.

  static Operand dense(const TensorType& type) {
    return {type.element, type.shape, dense_strides(type.shape)};
  }
};

class Routine;

/// All that is known of a launch before its memory is. On one kind of device, with one thread count, the call
/// and the inputs' values decide every bit of the output; addresses never do.
struct Call {
  Primitive primitive;
  std::vector<Operand> inputs;
  TensorType output;
  std::shared_ptr<const Routine> routine;  ///< If set, it runs in place of the primitive.
  bool allows_tf32 = false;                ///< A GPU may round float32 factors to TF32.
};

/// Where kernels report the first index out of range, since a GPU cannot throw. It lies in staging memory.
struct Fault {
  std::int32_t raised = 0;
  std::int32_t tag = 0;
  std::int64_t index = 0;
  std::int64_t size = 0;
};

struct Arguments {
  std::span<std::byte* const> inputs;  ///< Aligned to their elements.
  std::byte* output = nullptr;         ///< Aligned to memory::alignment, as is the workspace.
  std::byte* workspace = nullptr;
  Fault* fault = nullptr;
  std::int32_t tag = 0;                         ///< Goes into the Fault.
  memory::SpareThread* spare_thread = nullptr;  ///< Optional. Only the host uses it.
};

/// Who carries out a product, a convolution or an attention on a GPU: cuBLASLt or cuDNN, or else troupe's
/// plain kernels, which are far slower. No other call has a choice.
enum class Dispatch : std::uint8_t { no_choice, vendor, plain };

/// A call made ready for one stream. It allocates nothing when launched.
class Kernel : Immovable {
 public:
  virtual ~Kernel() = default;

  /// Must be called from a task given to the stream's `submit`.
  virtual void launch(const Arguments& arguments) const = 0;

  virtual Dispatch dispatch() const { return Dispatch::no_choice; }
};

/// Makes the kernels of one stream, and outlives them.
class Library : Immovable {
 public:
  virtual ~Library() = default;

  /// Called by the thread that drives the device, while no transfer is in flight.
  virtual std::unique_ptr<Kernel> prepare(const Call& call) = 0;
};

std::unique_ptr<Library> open_library(memory::Backend& backend, memory::Stream& stream);

/// The scratch memory that a launch needs, packed operands included. The device need not exist.
Bytes workspace_bytes(const Device& device, const Call& call);

/// Runs one call on the calling thread, for folding constants. Throws Refusal for an index out of range.
Tensor evaluate(const Call& call, std::span<std::byte* const> inputs);

}  // namespace troupe::kernels
