#include "cuda/calls/comparison.h"

#include <cmath>
#include <cstring>

#include "base/elements.h"
#include "kernels/cuda/launchers.h"
#include "kernels/cuda/library.h"
#include "kernels/cuda/library_calls/attention.h"
#include "kernels/plain_attention.h"
#include "kernels/portable/plan.h"
#include "memory/cuda/gpu_stream.h"

namespace troupe::gpu_tests {
namespace {

using namespace kernels;
using Addresses = std::vector<std::byte*>;

/// Keeps every tensor until it ends.
class Comparer {
 public:
  Comparer(memory::Backend& backend, memory::Stream& stream, Library& library)
      : backend_(backend), stream_(stream), library_(library) {}

  Comparison compare(const Call& call) {
    Addresses inputs;
    inputs.reserve(call.inputs.size());
    for (const Operand& input : call.inputs) inputs.push_back(draw(input));
    Addresses plain_inputs = inputs;
    if (const auto* gradient = std::get_if<AttentionGradient>(&call.primitive)) {
      Call forward{gradient->attention, call.inputs, AttentionSizes{call}.record()};
      forward.inputs.erase(forward.inputs.begin() + 3, forward.inputs.begin() + 5);
      Addresses given = inputs;
      given.erase(given.begin() + 3, given.begin() + 5);
      inputs[3] = run(forward, given);
      plain_inputs[3] = run_plain(forward, given);
    }
    const std::unique_ptr<Kernel> kernel = library_.prepare(call);
    std::byte* actual = launch(*kernel, call, inputs, cuda::workspace_bytes(call));
    std::byte* expected = run_plain(call, plain_inputs);
    Comparison comparison{kernel->dispatch()};
    for (const Piece& tensor : tensors_of(call)) {
      const std::int64_t offset = tensor.place.offset;
      const double error = relative_error(tensor.operand, actual + offset, expected + offset);
      if (std::isnan(error) || error > comparison.error) comparison.error = error;
    }
    return comparison;
  }

 private:
  static std::vector<Piece> tensors_of(const Call& call) {
    if (attention_of(call) == nullptr) return {{aligned_operand(call.output), {}}};
    const AttentionSizes sizes{call};
    if (std::holds_alternative<Attention>(call.primitive)) return {{aligned_operand(sizes.result()), {}}};
    return {cuda::gradient_in({}, sizes, 0), cuda::gradient_in({}, sizes, 1),
            cuda::gradient_in({}, sizes, 2)};
  }

  /// From -2 to 2, so that attention's weights are uneven.
  std::byte* draw(const Operand& operand) {
    std::int64_t count = 1;
    for (std::size_t axis = 0; axis < operand.shape.size(); ++axis)
      count += (operand.shape[axis] - 1) * operand.strides[axis];
    const TensorType wide{ElementType::float32, {count}};
    const Operand key = aligned_operand({ElementType::int64, {3}});
    const Operand scalar{wide.element, wide.shape, {0}};
    std::byte* fractions =
        run({Random{std::ssize(allocations_), count}, {key}, wide}, {put<std::int64_t>({1, 0, 0})});
    const Chain spread{{{.kind = Chain::Link::Kind::binary, .binary = BinaryFunction::multiply},
                        {.kind = Chain::Link::Kind::binary,
                         .binary = BinaryFunction::subtract,
                         .element = operand.element}}};
    return run({spread, {aligned_operand(wide), scalar, scalar}, {operand.element, {count}}},
               {fractions, put({4.0F}), put({2.0F})});
  }

  double relative_error(const Operand& tensor, std::byte* actual, std::byte* expected) {
    const TensorType wide{ElementType::float32, {element_count(tensor.shape)}};
    const Operand given = aligned_operand({tensor.element, wide.shape});
    const Operand numbers = aligned_operand(wide);
    const auto norm = [&](std::byte* terms) {
      std::byte* squares = run({Binary{BinaryFunction::multiply}, {numbers, numbers}, wide}, {terms, terms});
      std::byte* total = run({Reduce{Reduction::sum, {0}}, {numbers}, {wide.element, {1}}}, {squares});
      float sum = 0;
      backend_.download({total, sizeof sum}, [&](std::size_t /*offset*/, std::span<const std::byte> part) {
        std::memcpy(&sum, part.data(), sizeof sum);
      });
      return std::sqrt(sum);
    };
    actual = run({Cast{}, {given}, wide}, {actual});
    expected = run({Cast{}, {given}, wide}, {expected});
    return norm(run({Binary{BinaryFunction::subtract}, {numbers, numbers}, wide}, {actual, expected})) /
           norm(expected);
  }

  std::byte* run(const Call& call, const Addresses& inputs) {
    return launch(*library_.prepare(call), call, inputs, cuda::workspace_bytes(call));
  }

  std::byte* run_plain(const Call& call, const Addresses& inputs) {
    if (attention_of(call) == nullptr) {
      const auto kernel =
          cuda::prepare_portable(call, memory::cuda::handle_of(stream_), portable::Width::narrow);
      return launch(*kernel, call, inputs, portable::workspace_bytes(call));
    }
    constexpr Bytes scores_max = 1_GiB;
    const auto kernel =
        prepare_plain_attention(call, [&](const Call& part) { return library_.prepare(part); }, scores_max);
    return launch(*kernel, call, inputs, plain_attention_workspace(call, cuda::workspace_bytes, scores_max));
  }

  std::byte* launch(const Kernel& kernel, const Call& call, const Addresses& inputs, Bytes workspace_size) {
    std::byte* output = allocations_.emplace_back(backend_.allocate(call.output.bytes())).get();
    const memory::Allocation workspace = backend_.allocate(workspace_size);
    stream_.submit([&] { kernel.launch({inputs, output, workspace.get()}); });
    stream_.synchronize();
    return output;
  }

  template <class Number>
  std::byte* put(std::initializer_list<Number> numbers) {
    const auto bytes = std::as_bytes(std::span{numbers});
    std::byte* place = allocations_.emplace_back(backend_.allocate(Bytes{bytes.size()})).get();
    backend_.upload({place, bytes.size()}, [&](std::size_t /*offset*/, std::span<std::byte> part) {
      std::ranges::copy(bytes, part.begin());
    });
    return place;
  }

  memory::Backend& backend_;
  memory::Stream& stream_;
  Library& library_;
  std::vector<memory::Allocation> allocations_;
};

}  // namespace

Comparison compare_with_plain(const Call& call, memory::Backend& backend, memory::Stream& stream,
                              Library& library) {
  return Comparer{backend, stream, library}.compare(call);
}

double tolerance_of(const Call& call) {
  const ElementType element = call.inputs[0].element;
  if (element == ElementType::bfloat16) return 2e-2;
  return element == ElementType::float16 || call.allows_tf32 ? 3e-3 : 2e-4;
}

}  // namespace troupe::gpu_tests
