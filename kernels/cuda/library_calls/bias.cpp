#include "kernels/cuda/library_calls/bias.h"

#include <cmath>

#include "kernels/cuda/library_calls/attention.h"
#include "kernels/portable/plan.h"

namespace troupe::kernels::cuda {
namespace {

/// The library call's constants.
enum class Number : std::uint8_t {
  /// From here down, float32 loses a score of up to 16 that is added, so a row's weights are equal.
  swamping,
  floor,  ///< A power of two, which cuDNN can scale and subtract without rounding.
  never,
  zero,
  one,
  equal_weight,
};

Piece pick(const Piece& numbers, Number number) {
  return numbers.sliced(0, static_cast<int>(number), 1).reshaped({});
}

/// With heads first, and once for all the rows of the batch and all the heads that share it.
Piece compact_mask(const Call& call) {
  Piece mask = Piece::of_input(call, call.inputs.size() - 1).swapped(1, 2);
  for (const std::size_t axis : {0, 1}) {
    if (mask.operand.strides[axis] == 0) mask.operand.shape[axis] = 1;
  }
  return mask;
}

Call peaks_of(const Operand& mask) {
  return {Reduce{Reduction::maximum, {3}}, {mask}, {mask.element, portable::with_axis(mask.shape, 3, 1)}};
}

/// output = value <= limit ? low : other
Part where_low(const Piece& value, const Piece& limit, const Piece& low, const Piece& other,
               const Piece& output) {
  using Link = Chain::Link;
  const Chain chain{
      {{.kind = Link::Kind::binary, .binary = BinaryFunction::less_equal, .element = ElementType::boolean},
       {.kind = Link::Kind::select, .element = output.operand.element}}};
  std::vector inputs{value, limit, low, other};
  for (Piece& input : inputs) input = input.broadcast(output.operand.shape);
  return Part::of(chain, inputs, output);
}

}  // namespace

AttentionBias::AttentionBias(LibraryCall& library_call, const Call& call)
    : library_call_(library_call),
      call_(call),
      numbers_(library_call.hold(
          {-0x1p29F, -0x1p41F, -INFINITY, 0, 1, 1 / static_cast<float>(AttentionSizes{call}.keys)})),
      mask_(compact_mask(call)) {
  const Call peaks = peaks_of(mask_.operand);
  peaks_ = library_call.prepare(peaks.primitive, {mask_}, peaks.output);
}

Bytes AttentionBias::workspace_bytes(const Call& call) {
  return portable::workspace_bytes(peaks_of(compact_mask(call).operand));
}

Bytes AttentionBias::bytes_per_query(const Call& call) {
  return TensorType{ElementType::float32, portable::with_axis(compact_mask(call).operand.shape, 2, 1)}
      .bytes();
}

Piece AttentionBias::bias() {
  Piece bias = library_call_.reserve({ElementType::float32, mask_.operand.shape});
  library_call_.before.push_back(
      where_low(mask_, pick(numbers_, Number::swamping), pick(numbers_, Number::floor), mask_, bias));
  const Shape& shape = bias.operand.shape;
  const std::int64_t missing = divide_up(shape[3], row_unit) * row_unit - shape[3];
  if (missing == 0) return bias;
  const Piece gap = pick(numbers_, Number::floor).broadcast(portable::with_axis(shape, 3, missing));
  const TensorType padded{ElementType::float32, portable::with_axis(shape, 3, shape[3] + missing)};
  return library_call_.prepare(Concat{3}, {bias, gap}, padded).sliced(3, 0, shape[3]);
}

void AttentionBias::finish_forward() {
  const AttentionSizes sizes{call_};
  const Piece result{aligned_operand(sizes.result()), {}};
  library_call_.after.push_back(where_low(peaks_.swapped(1, 2), pick(numbers_, Number::never),
                                          pick(numbers_, Number::zero), result, result));
  if (!attention_of(call_)->keeps_statistics) return;
  const Piece kept = statistics_in({}, sizes);
  library_call_.after.push_back(where_low(peaks_, pick(numbers_, Number::swamping), peaks_, kept, kept));
}

Piece AttentionBias::statistics(const Piece& kept) {
  Piece floored = library_call_.reserve(kept.type());
  library_call_.before.push_back(
      where_low(peaks_, pick(numbers_, Number::swamping), pick(numbers_, Number::floor), kept, floored));
  return floored;
}

/// The floor swamps the statistics too, so cuDNN takes each weight in such a row for 1. All that a row adds
/// to the gradients is linear in its result's, which therefore takes on the true weight.
Piece AttentionBias::result_gradient(const Piece& given) {
  const Piece factors = library_call_.reserve({ElementType::float32, peaks_.operand.shape});
  library_call_.before.push_back(where_low(peaks_, pick(numbers_, Number::swamping),
                                           pick(numbers_, Number::equal_weight), pick(numbers_, Number::one),
                                           factors));
  library_call_.before.push_back(
      where_low(peaks_, pick(numbers_, Number::never), pick(numbers_, Number::zero), factors, factors));
  const Chain multiply{{{.kind = Chain::Link::Kind::binary,
                         .binary = BinaryFunction::multiply,
                         .element = given.operand.element}}};
  return library_call_.prepare(multiply, {given, factors.swapped(1, 2).broadcast(given.operand.shape)},
                               given.type());
}

}  // namespace troupe::kernels::cuda
