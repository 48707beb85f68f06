// Operators that fold or scan along axes.

#include <cmath>

#include "base/elements.h"
#include "graph/onnx/operators.h"
#include "graph/onnx/operators/integers.h"

namespace troupe::graph::importer {
namespace {

using Fold = Value (*)(Value x, const Axes& axes);

template <Reduction reduction>
Value plain(Value x, const Axes& axes) {
  return reduce(reduction, x, axes);
}

Value as_real(Value x) { return is_floating(x.element()) ? widen(x) : cast(x, ElementType::float64); }

Value any_mean(Value x, const Axes& axes) {
  return is_floating(x.element()) ? mean(x, axes) : integer_mean(x, axes);
}

Value l1_norm(Value x, const Axes& axes) { return sum(abs(x), axes); }
Value log_sum(Value x, const Axes& axes) { return log(sum(as_real(x), axes)); }

Value sum_of_squares(Value x, const Axes& axes) {
  x = widen(x);
  return sum(x * x, axes);
}

Value l2_norm(Value x, const Axes& axes) {
  // As in PyTorch, the gradient at 0 is 0.
  const Value squares = sum_of_squares(as_real(x), axes);
  const Value vanishes = equal(squares, 0);
  return except_where(vanishes, sqrt(select(vanishes, scalar_like(squares, 1), squares)));
}

Value log_sum_exp(Value x, const Axes& axes) {
  x = as_real(x);
  const Value largest = reduce(Reduction::maximum, x, axes);
  const Value shift = only_where(less(abs(largest), INFINITY), largest);
  return log(sum(exp(x - shift), axes)) + shift;
}

/// Folds integers of up to 32 bits in a type that is exact wherever the result is in range, so that any other
/// saturates, as in ONNX Runtime.
template <Fold folding, ElementType accumulator>
Value without_wrapping(Value x, const Axes& axes) {
  return folding(is_integer(x.element()) && byte_width(x.element()) < 8 ? cast(x, accumulator) : x, axes);
}

Value drop_axes_unless_kept(const Call& call, Value folded, const Axes& axes) {
  if (call.flag("keepdims", true)) return folded;
  Shape shape = folded.shape();
  for (const std::int64_t axis : axes) shape[normalize_axis(axis, folded.rank())] = -1;
  std::erase(shape, -1);
  return reshape(folded, std::move(shape));
}

template <Fold folding>
Results reduce_with(const Call& call) {
  Axes axes = call.integers("axes", 1);
  if (axes.empty() && !call.flag("noop_with_empty_axes")) axes = all_axes(call[0]);
  return drop_axes_unless_kept(call, saturate(folding(call[0], axes), call[0].element()), axes);
}

template <Reduction reduction>
Results position_of(const Call& call) {
  const std::int64_t axis = call.integer("axis", 0);
  return drop_axes_unless_kept(call, arg_reduce(reduction, call[0], axis, call.flag("select_last_index")),
                               {axis});
}

template <Reduction reduction>
Results cumulative(const Call& call) {
  const std::int64_t axis = normalize_axis(integer_of(call[1]), call[0].rank());
  const auto turn = [&](Value x) { return call.flag("reverse") ? flip(x, axis) : x; };
  Value running = scan(reduction, turn(call[0]), axis);
  if (call.flag("exclusive") && running.count() > 0) {
    const Shape before = with_size(Shape(running.rank()), axis, 1);
    running = pad(slice(running, axis, 0, running.size(axis) - 1),
                  scalar_like(running, reduction == Reduction::sum ? 0 : 1), running.shape(), before);
  }
  return turn(running);
}

/// Before opset 13, these operators work on all the axes from `axis` on as one.
template <Value (*function)(Value x, std::int64_t axis)>
Results along_axis(const Call& call) {
  if (call.opset >= 13) return function(call[0], call.integer("axis", -1));
  const std::int64_t axis = normalize_axis(call.integer("axis", 1), call[0].rank());
  if (axis == call[0].rank() - 1) return function(call[0], axis);
  return reshape(function(flatten(call[0], axis), 1), call[0].shape());
}

Value probabilities(Value x, std::int64_t axis) { return softmax(x, axis); }
Value log_probabilities(Value x, std::int64_t axis) { return softmax(x, axis, true); }

Value hardmax(Value x, std::int64_t axis) {
  const Value positions = along(iota(x.builder(), x.size(axis)), axis, x.rank());
  return cast(equal(positions, arg_reduce(Reduction::maximum, x, axis)), x.element());
}

Axes spatial_axes(Value image) {
  require_rank(image, 2, rank_max);
  const Axes axes = all_axes(image);
  return {axes.begin() + 2, axes.end()};
}

template <Fold folding>
Results global_pool(const Call& call) {
  return folding(call[0], spatial_axes(call[0]));
}

Results global_lp_pool(const Call& call) {
  const auto p = static_cast<double>(call.integer("p", 2));
  return power(sum(power(abs(call[0]), p), spatial_axes(call[0])), 1 / p);
}

Results lp_normalization(const Call& call) {
  const Axes axes{call.integer("axis", -1)};
  const std::int64_t p = call.integer("p", 2);
  if (p != 1 && p != 2) refuse("p must be 1 or 2, got {}", p);
  const Value x = widen(call[0]);
  const Value norm = p == 1 ? l1_norm(x, axes) : l2_norm(x, axes);
  return cast(x / select(equal(norm, 0), scalar_like(x, 1), norm), call[0].element());
}

constexpr std::string_view reduce_attributes = "axes keepdims noop_with_empty_axes";

constexpr Operator reduction_table[] = {
    {"ArgMax", position_of<Reduction::maximum>, "axis keepdims select_last_index"},
    {"ArgMin", position_of<Reduction::minimum>, "axis keepdims select_last_index"},
    {"CumProd", cumulative<Reduction::product>, "exclusive reverse"},
    {"CumSum", cumulative<Reduction::sum>, "exclusive reverse"},
    {"GlobalAveragePool", global_pool<mean>},
    {"GlobalLpPool", in_float32<global_lp_pool>, "p"},
    {"GlobalMaxPool", global_pool<plain<Reduction::maximum>>},
    {"Hardmax", along_axis<hardmax>, "axis"},
    {"LogSoftmax", along_axis<log_probabilities>, "axis"},
    {"LpNormalization", lp_normalization, "axis p"},
    {"ReduceL1", reduce_with<without_wrapping<l1_norm, ElementType::int64>>, reduce_attributes},
    {"ReduceL2", reduce_with<l2_norm>, reduce_attributes},
    {"ReduceLogSum", reduce_with<log_sum>, reduce_attributes},
    {"ReduceLogSumExp", reduce_with<log_sum_exp>, reduce_attributes},
    {"ReduceMax", reduce_with<plain<Reduction::maximum>>, reduce_attributes},
    {"ReduceMean", reduce_with<any_mean>, reduce_attributes},
    {"ReduceMin", reduce_with<plain<Reduction::minimum>>, reduce_attributes},
    {"ReduceProd", reduce_with<without_wrapping<plain<Reduction::product>, ElementType::float64>>,
     reduce_attributes},
    {"ReduceSum", reduce_with<without_wrapping<plain<Reduction::sum>, ElementType::int64>>,
     reduce_attributes},
    {"ReduceSumSquare", reduce_with<without_wrapping<sum_of_squares, ElementType::float64>>,
     reduce_attributes},
    {"Softmax", along_axis<probabilities>, "axis"},
};

}  // namespace

std::span<const Operator> reduction_operators() { return reduction_table; }

}  // namespace troupe::graph::importer
