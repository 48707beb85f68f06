#include "graph/derivatives.h"

#include <cmath>
#include <functional>
#include <numbers>

#include "base/errors.h"
#include "graph/attention.h"
#include "graph/experts.h"
#include "graph/inspect.h"

// A rule prefers the output to the input where either would do, since the next node mostly keeps the output
// anyway. Rules for two inputs may repeat work; the repeats are merged afterwards.
namespace troupe::graph {
namespace {

/// What a rule is asked.
struct RuleInput {
  Value y;
  std::size_t position;
  Value dy;

  Value operand(std::size_t which) const { return operand_of(y, which); }
  Value x() const { return operand(position); }
};

[[noreturn]] void refuse_quantized() {
  refuse("the scale or zero point of a quantised weight cannot be trained; freeze what it follows from");
}

Value zeros_like(Value x) { return full(x.builder(), x.type(), 0); }

/// Undoes the broadcasting of `narrow`.
Value summed_like(Value narrow, Value wide) {
  Axes axes = all_axes(wide);
  std::erase_if(axes, [&](std::int64_t axis) { return narrow.size(axis) != 1; });
  return sum(wide, std::move(axes));
}

/// Whether the matrices of `x` lie column by column. A gradient that lies alike needs no transposing copy.
bool lies_transposed(Value x) {
  if (x.rank() < 2 || x.size(-1) == 1 || x.size(-2) == 1) return false;
  const Strides strides = layout_of(x).operand.strides;
  return strides.end()[-2] != 0 && std::abs(strides.end()[-2]) < std::abs(strides.back());
}

Value flipped_matrices(Value x) { return swap_axes(x, -2, -1); }

std::optional<Value> rule(const kernels::Unary& primitive, const RuleInput& at) {
  using enum UnaryFunction;
  const Value x = at.x();
  const Value y = at.y;
  const Value dy = at.dy;
  switch (primitive.function) {
    case sign:
    case floor:
    case ceil:
    case round: return std::nullopt;
    case negate: return -dy;
    case absolute: return dy * unary(sign, x);
    case relu: return only_where(less(0, y), dy);
    case reciprocal: return -(dy * y * y);
    case sqrt: return dy / (y * 2);
    case exp: return dy * y;
    case expm1: return dy * (y + 1);
    case log: return dy / x;
    case log1p: return dy / (x + 1);
    case logistic: return dy * y * (1 - y);
    case erf: return dy * unary(exp, -(x * x)) * (2 * std::numbers::inv_sqrtpi);
    case sin: return dy * unary(cos, x);
    case cos: return -(dy * unary(sin, x));
    case tan: return dy * (y * y + 1);
    case asin: return dy / unary(sqrt, 1 - x * x);
    case acos: return -(dy / unary(sqrt, 1 - x * x));
    case atan: return dy / (x * x + 1);
    case sinh: return dy * unary(cosh, x);
    case cosh: return dy * unary(sinh, x);
    case tanh: return dy * (1 - y * y);
    case asinh: return dy / unary(sqrt, x * x + 1);
    case acosh: return dy / unary(sqrt, x * x - 1);
    case atanh: return dy / (1 - x * x);
    case gelu: return dy * unary(gelu_derivative, x);
    case gelu_tanh: return dy * unary(gelu_tanh_derivative, x);
    case gelu_derivative:
    case gelu_tanh_derivative: break;
  }
  broken("a derivative is not differentiated again");
}

/// Takes PyTorch's limits where the formulas would give 0 times infinity.
std::optional<Value> power_rule(const RuleInput& at) {
  const Value base = at.operand(0);
  const Value exponent = at.operand(1);
  if (at.position == 1) {
    return except_where(equal(base, 0) & less_equal(0, exponent), at.dy * at.y * log(base));
  }
  const std::optional<double> number = uniform_number(exponent);
  if (number == 0) return std::nullopt;
  if (number) return power(base, *number - 1) * *number * at.dy;
  return except_where(equal(exponent, 0), power(base, exponent - 1) * exponent * at.dy);
}

std::optional<Value> rule(const kernels::Binary& primitive, const RuleInput& at) {
  const Value left = at.operand(0);
  const Value right = at.operand(1);
  const Value dy = at.dy;
  const bool is_left = at.position == 0;
  switch (primitive.function) {
    case BinaryFunction::add: return dy;
    case BinaryFunction::subtract: return is_left ? dy : -summed_like(right, dy);
    case BinaryFunction::multiply: return dy * (is_left ? right : left);
    case BinaryFunction::divide: return is_left ? dy / right : -(summed_like(right, dy * at.y) / right);
    case BinaryFunction::remainder:
    case BinaryFunction::modulo: return is_left ? dy : summed_like(right, (at.y - left) * dy) / right;
    case BinaryFunction::power: return power_rule(at);
    // A tie goes to the left, so that a clamp lets the gradient through at its bounds.
    case BinaryFunction::minimum:
    case BinaryFunction::maximum: return (is_left ? only_where : except_where)(equal(at.y, left), dy);
    default: broken("only arithmetic has a gradient");
  }
}

Value rule(const kernels::Select&, const RuleInput& at) {
  return (at.position == 1 ? only_where : except_where)(at.operand(0), at.dy);
}

Value rule(const kernels::Cast&, const RuleInput& at) { return cast(at.dy, at.x().element()); }

Value rule(const kernels::Pad& primitive, const RuleInput& at) {
  const Value x = at.operand(0);
  if (at.position == 0) return x.builder().add(Slice{primitive.before, primitive.step}, {at.dy}, x.type());
  const Value filled = pad(zeros_like(x), scalar_like(x, 1), at.y.shape(), primitive.before, primitive.step);
  return reshape(sum(at.dy * filled, all_axes(filled)), at.x().shape());
}

Value rule(const kernels::Concat& primitive, const RuleInput& at) {
  std::int64_t start = 0;
  for (std::size_t part = 0; part < at.position; ++part) start += at.y.input(part).size(primitive.axis);
  return slice(at.dy, primitive.axis, start, at.x().size(primitive.axis));
}

Value rule(const kernels::Gather& primitive, const RuleInput& at) {
  const Value data = at.x();
  Axes order = all_axes(data);
  if (lies_transposed(data)) std::swap(order.end()[-2], order.back());
  const Value stored = scatter_elements(zeros_like(transpose(data, order)), transpose(at.operand(1), order),
                                        transpose(at.dy, order), order[primitive.axis], Reduction::sum);
  return transpose(stored, order);
}

/// Gives each element the value at the place in the output that it was folded into.
using Spread = std::function<Value(Value)>;

/// Folds a function of the elements as the node folds the elements themselves.
using Refold = std::function<Value(Reduction, const std::function<Value(Value, const Spread&)>&)>;

/// Serves Reduce and Scatter alike.
Value fold_rule(Reduction reduction, const RuleInput& at, const Spread& spread, const Refold& refold) {
  const Value x = at.x();
  if (reduction == Reduction::sum) return broadcast_to(spread(at.dy), x.shape());
  if (reduction == Reduction::product) {
    // The product of the others, without dividing by 0.
    const auto zero = [](Value part, const Spread&) { return cast(equal(part, 0), ElementType::int64); };
    const auto nonzero = [](Value part, const Spread&) {
      return select(equal(part, 0), scalar_like(part, 1), part);
    };
    return only_where(equal(spread(refold(Reduction::sum, zero)), zero(x, spread)),
                      spread(at.dy * refold(Reduction::product, nonzero)) / nonzero(x, spread));
  }
  // Equal extremes share evenly.
  const auto wins = [&](Value part, const Spread& own) { return cast(equal(part, own(at.y)), x.element()); };
  return wins(x, spread) * spread(at.dy / refold(Reduction::sum, wins));
}

Value rule(const kernels::Reduce& primitive, const RuleInput& at) {
  const Spread same = std::identity{};
  return fold_rule(primitive.reduction, at, same, [&](Reduction reduction, const auto& function) {
    return reduce(reduction, function(at.x(), same), primitive.axes);
  });
}

Value rule(const kernels::Scatter& primitive, const RuleInput& at) {
  const std::int64_t axis = primitive.axis;
  const Value data = at.operand(0);
  const Value indices = at.operand(1);
  const Value updates = at.operand(2);
  const Spread same = std::identity{};
  const Spread gathered = [&](Value output) { return gather_elements(output, indices, axis); };
  if (primitive.reduction != Reduction::replace) {
    const Refold refold = [&](Reduction reduction, const auto& function) {
      return scatter_elements(function(data, same), indices, function(updates, gathered), axis, reduction);
    };
    return fold_rule(primitive.reduction, at, at.position == 0 ? same : gathered, refold);
  }
  if (at.position == 0)
    return scatter_elements(at.dy, indices, zeros_like(updates), axis, Reduction::replace);

  // Of the updates to one place, only the last counts.
  const Value turns =
      broadcast_to(along(iota(data.builder(), updates.size(axis)), axis, updates.rank()), updates.shape());
  const Value untouched = full(data.builder(), {ElementType::int64, data.shape()}, 0);
  const Value last = scatter_elements(untouched, indices, turns, axis, Reduction::replace);
  return only_where(equal(gathered(last), turns), gathered(at.dy));
}

Value rule(const kernels::Scan& primitive, const RuleInput& at) {
  const std::int64_t axis = primitive.axis;
  const auto sums_from = [&](Value terms) {
    return flip(scan(Reduction::sum, flip(terms, axis), axis), axis);
  };
  if (primitive.reduction == Reduction::sum) return sums_from(at.dy);

  // Dividing works up to the first 0. That needs the products without it, and nothing after it matters.
  const Value x = at.x();
  const Value zeros_so_far = scan(Reduction::sum, cast(equal(x, 0), ElementType::int64), axis);
  const Value first_zero = equal(x, 0) & equal(zeros_so_far, 1);
  const Value without = scan(Reduction::product, select(first_zero, scalar_like(x, 1), x), axis);
  return select(equal(zeros_so_far, 0), sums_from(at.dy * at.y) / x,
                only_where(first_zero, sums_from(at.dy * without)));
}

Value rule(const kernels::MatMul&, const RuleInput& at) {
  if (at.position == 2) return at.dy;
  const Value left = at.position == 0 ? at.dy : flipped_matrices(at.operand(0));
  const Value right = at.position == 0 ? flipped_matrices(at.operand(1)) : at.dy;
  if (!lies_transposed(at.x())) return matmul(left, right);
  return flipped_matrices(matmul(flipped_matrices(right), flipped_matrices(left)));
}

Value rule(const kernels::GroupedMatMul& primitive, const RuleInput& at) {
  const Value groups = at.operand(1);
  if (at.position == 0) return grouped_matmul(at.dy, groups, flipped_matrices(matrices_of(at.y)));
  if (primitive.quantization) refuse_quantized();
  const auto summed = [&](Value left, Value right) {
    return left.builder().add(kernels::GroupedMatMul{kernels::GroupedMatMul::Pass::weight_gradient},
                              {left, groups, right},
                              {left.element(), {at.x().size(0), left.size(1), right.size(1)}});
  };
  return lies_transposed(at.x()) ? flipped_matrices(summed(at.dy, at.operand(0)))
                                 : summed(at.operand(0), at.dy);
}

std::optional<Value> rule(const kernels::Bitcast&, const RuleInput&) { return std::nullopt; }

/// The three passes are the derivatives of one trilinear form, so each one's gradients are the other two.
Value rule(const kernels::Convolution& primitive, const RuleInput& at) {
  using enum kernels::Convolution::Pass;
  if (at.position == 2) {
    Axes others = all_axes(at.dy);
    std::erase(others, 1);
    return reshape(sum(at.dy, others), at.x().shape());
  }
  const auto pass = [&](kernels::Convolution::Pass which, Value first, Value second) {
    return convolve({which, primitive.window, primitive.groups}, {first, second}, at.x().shape());
  };
  const Value dy = at.dy;
  const Value other = at.operand(1 - at.position);
  const bool is_first = at.position == 0;
  switch (primitive.pass) {
    case forward: return is_first ? pass(image_gradient, dy, other) : pass(weight_gradient, other, dy);
    case image_gradient: return is_first ? pass(forward, dy, other) : pass(weight_gradient, dy, other);
    default: return is_first ? pass(image_gradient, other, dy) : pass(forward, other, dy);
  }
}

Value rule(const kernels::Pool& primitive, const RuleInput& at) {
  const Value image = at.x();
  const std::int64_t channels = image.size(1);
  if (primitive.kind == kernels::Pool::Kind::sum) {
    const TensorType ones{image.element(), joined({channels, 1}, primitive.window.size)};
    return convolve({kernels::Convolution::Pass::image_gradient, primitive.window, channels},
                    {at.dy, full(image.builder(), ones, 1)}, image.shape());
  }
  const Value winners = pool({kernels::Pool::Kind::position_of_maximum, primitive.window}, image,
                             {at.y.shape().begin() + 2, at.y.shape().end()});
  const auto flat = [&](Value x) { return reshape(x, {image.size(0), channels, -1}); };
  return reshape(scatter_elements(zeros_like(flat(image)), flat(winners), flat(at.dy), 2, Reduction::sum),
                 image.shape());
}

Value rule(const kernels::Softmax& primitive, const RuleInput& at) {
  return at.y.builder().add(kernels::SoftmaxGradient{primitive.logarithm}, {at.y, at.dy}, at.y.type());
}

Value rule(const kernels::LogLikelihood& primitive, const RuleInput& at) {
  std::vector inputs{at.x(), at.operand(1), at.dy};
  if (is_half(at.x().element())) inputs.push_back(at.y);
  return at.y.builder().add(kernels::LogLikelihoodGradient{primitive}, inputs, at.x().type());
}

Value rule(const kernels::Attention&, const RuleInput& at) {
  return attention_derivative(at.y, at.position, at.dy);
}

/// Keeps nothing but x from the forward pass, and finds its statistics again.
Value rule(const kernels::Normalize& primitive, const RuleInput& at) {
  const Value x = at.operand(0);
  Builder& builder = x.builder();
  if (at.position == 0) {
    return builder.add(kernels::NormalizeGradient{primitive},
                       {x, at.dy, broadcast_to(at.operand(1), x.shape())}, x.type());
  }
  const Value terms = at.position == 2 ? at.dy
                                       : builder.add(kernels::NormalizeGradient{primitive, true}, {x, at.dy},
                                                     {widened(x.element()), x.shape()});
  Axes rows = all_axes(terms);
  rows.pop_back();
  return cast(reshape(sum(terms, rows), at.x().shape()), x.element());
}

Value rule(const kernels::Dequantize&, const RuleInput&) { refuse_quantized(); }

std::optional<Value> primitive_rule(const kernels::Primitive& primitive, const RuleInput& at) {
  return std::visit(
      [&](const auto& kind) -> std::optional<Value> {
        if constexpr (requires { rule(kind, at); }) {
          return rule(kind, at);
        } else {
          broken("every primitive from floating point to floating point has a derivative");
        }
      },
      primitive);
}

}  // namespace

Value operand_of(Value y, std::size_t position) {
  const Value input = y.input(position);
  const bool by_element = y.node().as<kernels::Binary>() || y.node().as<kernels::Select>();
  const bool stretched_here = input.node().as<Broadcast>() && input.node().origin == y.node().origin;
  return by_element && stretched_here ? input.input(0) : input;
}

std::optional<Value> derivative(Value y, std::size_t position, Value dy) {
  const RuleInput at{y, position, dy};
  if (y.node().as<Reshape>()) return reshape(dy, at.x().shape());
  if (y.node().as<Broadcast>()) return summed_like(at.x(), dy);
  if (const auto* view = y.node().as<Transpose>()) return transpose(dy, inverse_order(view->permutation));
  const std::optional<Value> gradient = primitive_rule(*y.node().as<kernels::Primitive>(), at);
  return gradient ? std::optional{summed_like(at.x(), *gradient)} : std::nullopt;
}

Value softmax_derivative(Value y, Value dy) {
  return y.builder().add(kernels::SoftmaxGradient{}, {y, dy}, y.type());
}

}  // namespace troupe::graph
