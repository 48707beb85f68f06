#include "graph/onnx/operators/integers.h"

#include <cmath>

#include "base/elements.h"

namespace troupe::graph::importer {

Value as_floating(Value x) {
  if (is_floating(x.element())) return widen(x);
  return cast(x, byte_width(x.element()) <= 2 ? ElementType::float32 : ElementType::float64);
}

Value saturate(Value x, ElementType element) {
  const bool is_signed = is_signed_integer(element);
  if (x.element() == element || !is_integer(element)) return cast(x, element);
  // A cast to 64 bits stops at the ends by itself, but for a negative number's to uint64.
  if (byte_width(element) == 8) return cast(is_signed ? x : maximum(x, 0), element);
  x = byte_width(element) == 4 ? cast(x, ElementType::int64) : widen(x);
  const double end = std::ldexp(1.0, 8 * static_cast<int>(byte_width(element)) - (is_signed ? 1 : 0));
  return cast(minimum(maximum(x, is_signed ? -end : 0), end - 1), element);
}

Value exact_or_saturated(Value estimate, Value wrapped, Value is_whole) {
  const Value saturated = saturate(estimate, wrapped.element());
  if (byte_width(wrapped.element()) < 8) return saturated;
  // What wraps is off by a multiple of 2^64.
  const Value fits = less(abs(cast(wrapped, estimate.element()) - estimate), 0x1p63);
  return select(is_whole & fits, wrapped, saturated);
}

Value integer_mean(Value x, const Axes& axes) {
  std::int64_t count = 1;
  for (const std::int64_t axis : axes) count *= x.size(axis);
  if (x.element() == ElementType::boolean) refuse("expected numbers, got {}", to_string(x.type()));
  if (byte_width(x.element()) < 8) return cast(sum(cast(x, ElementType::int64), axes) / count, x.element());

  // Quotients and remainders are summed apart, so neither overflows.
  const Value divisor = scalar_like(x, static_cast<double>(count));
  const Value remainders = sum(binary(BinaryFunction::remainder, x, divisor), axes);
  const Value whole = sum(x / divisor, axes) + remainders / divisor;
  // A fraction of the other sign takes the mean one nearer to zero.
  const Value fraction = unary(UnaryFunction::sign, binary(BinaryFunction::remainder, remainders, divisor));
  return select(less(unary(UnaryFunction::sign, whole) * fraction, 0), whole + fraction, whole);
}

Value integer_range(Value start, Value limit, Value delta) {
  constexpr std::uint64_t count_max = std::uint64_t{1} << 53U;
  const std::int64_t first = integer_of(start);
  const std::int64_t end = integer_of(limit);
  const std::int64_t step = integer_of(delta);
  // Only an unsigned type holds every distance.
  const auto distance = [](std::int64_t from, std::int64_t to) {
    return from < to ? static_cast<std::uint64_t>(to) - static_cast<std::uint64_t>(from) : 0;
  };
  const std::uint64_t span = step > 0 ? distance(first, end) : distance(end, first);
  const std::uint64_t stride = step > 0 ? distance(0, step) : distance(step, 0);
  if (step == 0 || span / stride >= count_max)
    refuse("steps of {} never lead from {} to {}", step, first, end);

  const auto count = static_cast<std::int64_t>(span == 0 ? 0 : (span - 1) / stride + 1);
  Value values = iota(start.builder(), count, start.element());
  if (step != 1) values = values * cast(reshape(list_of(start.builder(), {step}), {}), start.element());
  return first != 0 ? values + reshape(start, {}) : values;
}

}  // namespace troupe::graph::importer
