#pragma once

#include <optional>
#include <vector>

#include "graph/builder.h"

// Formulas over values. They broadcast as NumPy does, take negative axes, and throw Refusal for shapes or
// types that do not suit. Element types are never promoted. kernels/primitives.h defines what each computes.
namespace troupe::graph {

using kernels::BinaryFunction;
using kernels::Reduction;
using kernels::UnaryFunction;

// Constants.

/// Casts a tensor on the host.
Tensor cast_tensor(const Tensor& tensor, ElementType element);
Value scalar(Builder& builder, ElementType element, double number);
Value full(Builder& builder, const TensorType& type, double number);
Value iota(Builder& builder, std::int64_t count, ElementType element = ElementType::int64);
inline Value scalar_like(Value x, double number) { return scalar(x.builder(), x.element(), number); }

/// The number that every element holds, if `x` is a literal of one element or a view of one.
std::optional<double> uniform_number(Value x);

Value random_key(Builder& builder);

/// float32 in [0, 1), keyed by the current origin and `draw`. `rows` is the micro-batch's.
Value random_uniform(Builder& builder, const Shape& shape, std::int64_t rows, std::int64_t draw = 0);

// Views.

/// One size may be -1.
Value reshape(Value x, Shape shape);
Value transpose(Value x, Axes permutation);
Value swap_axes(Value x, std::int64_t first, std::int64_t second);
Value move_axis(Value x, std::int64_t from, std::int64_t to);
Value unsqueeze(Value x, std::int64_t axis);
Value squeeze(Value x, std::int64_t axis);
Value broadcast_to(Value x, const Shape& shape);

/// `count` elements along `axis`, the first at `start`.
Value slice(Value x, std::int64_t axis, std::int64_t start, std::int64_t count, std::int64_t step = 1);
Value flip(Value x, std::int64_t axis);
/// A view of a list that broadcasts along `axis` of a tensor of `rank`.
Value along(Value list, std::int64_t axis, std::int64_t rank);

// Element by element.

Value unary(UnaryFunction function, Value x);
Value binary(BinaryFunction function, Value left, Value right);
Value select(Value condition, Value if_true, Value if_false);
Value cast(Value x, ElementType element);
Value bitcast(Value x, ElementType element);

/// Two values, or a value and a number that takes its element type.
template <class Left, class Right>
concept Terms =
    (std::is_same_v<Left, Value> && (std::is_same_v<Right, Value> || std::is_arithmetic_v<Right>)) ||
    (std::is_arithmetic_v<Left> && std::is_same_v<Right, Value>);

#define TROUPE_BINARY_FORMULA(name, function)                                              \
  template <class Left, class Right>                                                       \
    requires Terms<Left, Right>                                                            \
  Value name(Left left, Right right) {                                                     \
    return binary(BinaryFunction::function, as_value(left, right), as_value(right, left)); \
  }

template <class Own, class Other>
Value as_value(Own own, [[maybe_unused]] Other other) {
  if constexpr (std::is_same_v<Own, Value>) {
    return own;
  } else {
    return scalar_like(other, static_cast<double>(own));
  }
}

TROUPE_BINARY_FORMULA(operator+, add)
TROUPE_BINARY_FORMULA(operator-, subtract)
TROUPE_BINARY_FORMULA(operator*, multiply)
TROUPE_BINARY_FORMULA(operator/, divide)
TROUPE_BINARY_FORMULA(operator&, bit_and)
TROUPE_BINARY_FORMULA(operator|, bit_or)
TROUPE_BINARY_FORMULA(modulo, modulo)
TROUPE_BINARY_FORMULA(power, power)
TROUPE_BINARY_FORMULA(minimum, minimum)
TROUPE_BINARY_FORMULA(maximum, maximum)
TROUPE_BINARY_FORMULA(equal, equal)
TROUPE_BINARY_FORMULA(less, less)
TROUPE_BINARY_FORMULA(less_equal, less_equal)
#undef TROUPE_BINARY_FORMULA

inline Value operator-(Value x) { return unary(UnaryFunction::negate, x); }
inline Value logical_not(Value x) { return equal(x, 0); }
inline Value abs(Value x) { return unary(UnaryFunction::absolute, x); }
inline Value relu(Value x) { return unary(UnaryFunction::relu, x); }
inline Value floor(Value x) { return unary(UnaryFunction::floor, x); }
inline Value sqrt(Value x) { return unary(UnaryFunction::sqrt, x); }
inline Value exp(Value x) { return unary(UnaryFunction::exp, x); }
inline Value log(Value x) { return unary(UnaryFunction::log, x); }
inline Value tanh(Value x) { return unary(UnaryFunction::tanh, x); }
inline Value logistic(Value x) { return unary(UnaryFunction::logistic, x); }

/// `x` where the condition holds, or where it does not, and zeros elsewhere.
inline Value only_where(Value condition, Value x) { return select(condition, x, scalar_like(x, 0)); }
inline Value except_where(Value condition, Value x) { return select(condition, scalar_like(x, 0), x); }

inline void accumulate(std::optional<Value>& total, Value term) { total = total ? *total + term : term; }

// Moving elements.

/// Puts x[i] at before + i * step in a tensor of `shape` that is otherwise `filler`. An empty `step` is
/// all 1.
Value pad(Value x, Value filler, Shape shape, Shape before, Shape step = {});
Value concat(const std::vector<Value>& parts, std::int64_t axis);

/// Takes single elements. `indices` has the rank of `data`; their other axes broadcast.
Value gather_elements(Value data, Value indices, std::int64_t axis, bool wraps = true);

/// Takes whole slices: `axis` is replaced by the axes of `indices`.
Value gather(Value data, Value indices, std::int64_t axis);

/// `updates` has the shape of `data` but for `axis`, and `indices` broadcasts to it.
Value scatter_elements(Value data, Value indices, Value updates, std::int64_t axis, Reduction reduction);

// Along axes. Folded axes keep size 1.

Value reduce(Reduction reduction, Value x, Axes axes);
inline Value sum(Value x, Axes axes) { return reduce(Reduction::sum, x, std::move(axes)); }
Value mean(Value x, const Axes& axes);
Axes all_axes(Value x);
/// Counted from the start. Throws Refusal if one repeats.
Axes ascending(Axes axes, std::int64_t rank);
Value arg_reduce(Reduction reduction, Value x, std::int64_t axis, bool prefers_last = false);
Value scan(Reduction reduction, Value x, std::int64_t axis);
Value sort_positions(Value x, std::int64_t axis, bool descending);
Value softmax(Value x, std::int64_t axis, bool logarithm = false);

/// Along the last axis. `scale` and `bias` broadcast to it.
Value normalize(kernels::Normalize kind, Value x, Value scale, std::optional<Value> bias);

// Products and windows.

/// NumPy's matmul. A stack of matrices times one matrix becomes a single tall product.
Value matmul(Value left, Value right, std::optional<Value> addend = std::nullopt);

/// `inputs` are as the pass lists them, and `shape` is the output's.
Value convolve(const kernels::Convolution& convolution, const std::vector<Value>& inputs, Shape shape);
Value pool(const kernels::Pool& pool, Value image, const Shape& spatial_shape);

}  // namespace troupe::graph
