// Operators that work element by element.

#include <cmath>

#include "base/elements.h"
#include "graph/onnx/operators.h"
#include "graph/onnx/operators/integers.h"

namespace troupe::graph::importer {
namespace {

template <UnaryFunction function>
Results apply(const Call& call) {
  return unary(function, call[0]);
}

template <BinaryFunction function>
Results fold(const Call& call) {
  Value result = call[0];
  for (std::size_t input = 1; input < call.inputs.size(); ++input)
    result = binary(function, result, call[input]);
  return result;
}

template <BinaryFunction function>
Results combine(const Call& call) {
  return binary(function, call[0], call[1]);
}

Results total(const Call& call) {
  return call.inputs.size() > 2 ? in_float32<fold<BinaryFunction::add>>(call)
                                : fold<BinaryFunction::add>(call);
}

Results greater(const Call& call) { return less(call[1], call[0]); }
Results greater_or_equal(const Call& call) { return less_equal(call[1], call[0]); }
Results average(const Call& call) { return fold<BinaryFunction::add>(call).values[0] / call.inputs.size(); }
Results where(const Call& call) { return select(call[0], call[1], call[2]); }
Results negation(const Call& call) { return logical_not(call[0]); }
Results is_nan(const Call& call) { return logical_not(equal(call[0], call[0])); }

/// ONNX leaves a number out of range undefined. Other runtimes agree on wrapping it into 8 or 16 bits, but
/// give an end of int32.
Value converted_to(Value x, ElementType element) {
  return is_floating(x.element()) && element == ElementType::int32 ? saturate(x, element) : cast(x, element);
}

Results cast_like(const Call& call) { return converted_to(call[0], call[1].element()); }

Results cast_to(const Call& call) {
  if (call.integer("to") == 0) refuse("the type to cast to is undefined");
  return converted_to(call[0], call.element("to", {}));
}

Results bitwise_not(const Call& call) {
  return binary(BinaryFunction::bit_xor, call[0],
                cast(scalar(call.builder, ElementType::int64, -1), call[0].element()));
}

Results bit_shift(const Call& call) {
  const bool left = call.text("direction", "") == "LEFT";
  return binary(left ? BinaryFunction::shift_left : BinaryFunction::shift_right, call[0], call[1]);
}

Results mod(const Call& call) {
  return binary(call.flag("fmod") ? BinaryFunction::remainder : BinaryFunction::modulo, call[0], call[1]);
}

Results to_the_power(const Call& call) {
  const Value base = call[0];
  const Value exponent = call[1];
  const Value alike = cast(exponent, base.element());
  if (!is_floating(base.element()) && is_floating(exponent.element())) {
    const Value real = cast(exponent, ElementType::float64);
    return exact_or_saturated(power(cast(base, ElementType::float64), real), power(base, alike),
                              equal(cast(alike, ElementType::float64), real));
  }
  const std::optional<double> number = uniform_number(exponent);
  const bool is_held = exponent.element() == base.element() || (number && number == uniform_number(alike));
  if (is_held || !is_half(base.element())) return power(base, alike);
  return cast(power(widen(base), cast(exponent, ElementType::float32)), base.element());
}

Results is_inf(const Call& call) {
  // Nothing equals NaN.
  const double positive = call.flag("detect_positive", true) ? INFINITY : NAN;
  const double negative = call.flag("detect_negative", true) ? -INFINITY : NAN;
  return equal(call[0], positive) | equal(call[0], negative);
}

Results clip(const Call& call) {
  Value x = call[0];
  if (call.has("min")) x = maximum(x, call.real("min", 0));
  if (call.has("max")) x = minimum(x, call.real("max", 0));
  if (call.optional(1)) x = maximum(x, reshape(call[1], {}));
  if (call.optional(2)) x = minimum(x, reshape(call[2], {}));
  return x;
}

// Activations.

Value rectify(Value x, Value below_zero) { return select(less(0, x), x, below_zero); }

/// The clamp keeps the side that is not chosen finite, and with it the gradient.
Value exponential_tail(Value x) { return unary(UnaryFunction::expm1, except_where(less(0, x), x)); }

Value hard_sigmoid_of(Value x, double alpha, double beta) { return minimum(maximum(x * alpha + beta, 0), 1); }

Value softplus_of(Value x) {
  // Beyond this it equals x in every type, and before it exp does not overflow.
  const Value large = less(40, x);
  return select(large, x, unary(UnaryFunction::log1p, exp(except_where(large, x))));
}

Value gelu_of(const Call& call) {
  return unary(call.text("approximate", "none") == "tanh" ? UnaryFunction::gelu_tanh : UnaryFunction::gelu,
               call[0]);
}

Value swish_of(const Call& call) {
  const double alpha = call.real("alpha", 1);
  return call[0] * logistic(alpha == 1 ? call[0] : call[0] * alpha);
}

Results leaky_relu(const Call& call) { return rectify(call[0], call[0] * call.real("alpha", 0.01)); }
Results elu(const Call& call) { return rectify(call[0], exponential_tail(call[0]) * call.real("alpha", 1)); }
Results softplus(const Call& call) { return softplus_of(call[0]); }
Results softsign(const Call& call) { return call[0] / (1 + abs(call[0])); }
Results mish(const Call& call) { return call[0] * tanh(softplus_of(call[0])); }
Results hard_swish(const Call& call) { return call[0] * hard_sigmoid_of(call[0], 1.0 / 6, 0.5); }
Results gelu(const Call& call) { return gelu_of(call); }
Results geglu(const Call& call) { return gelu_of(call) * call[1]; }
Results swish(const Call& call) { return swish_of(call); }
Results swiglu(const Call& call) { return swish_of(call) * call[1]; }

Results prelu(const Call& call) {
  // Before opset 7 there was no broadcasting, and a list of slopes meant one for each channel.
  const bool by_channel = call.opset < 7 && call[1].rank() == 1 && call[0].rank() > 1;
  return rectify(call[0], call[0] * (by_channel ? along(call[1], 1, call[0].rank()) : call[1]));
}

Results hard_sigmoid(const Call& call) {
  return hard_sigmoid_of(call[0], call.real("alpha", 0.2), call.real("beta", 0.5));
}

Results celu(const Call& call) {
  const double alpha = call.real("alpha", 1);
  const Value negative = except_where(less(0, call[0]), call[0]);
  return rectify(call[0], unary(UnaryFunction::expm1, negative / alpha) * alpha);
}

Results selu(const Call& call) {
  return rectify(call[0], exponential_tail(call[0]) * call.real("alpha", 1.6732632423543772)) *
         call.real("gamma", 1.0507009873554805);
}

Results thresholded_relu(const Call& call) {
  return only_where(less(call.real("alpha", 1), call[0]), call[0]);
}

Results shrink(const Call& call) {
  const double bias = call.real("bias", 0);
  const auto shifted = [&](Value x) { return x - unary(UnaryFunction::sign, x) * bias; };
  const Value x = call[0];
  const Value real = is_floating(x.element()) ? x : cast(x, ElementType::float64);
  const Value is_whole = scalar(call.builder, ElementType::boolean, bias == std::trunc(bias) ? 1 : 0);
  const Value shrunk =
      is_floating(x.element()) ? shifted(x) : exact_or_saturated(shifted(real), shifted(x), is_whole);
  return only_where(less(call.real("lambd", 0.5), abs(real)), shrunk);
}

using Unary = UnaryFunction;
using Binary = BinaryFunction;

constexpr Operator arithmetic_table[] = {
    {"Abs", apply<Unary::absolute>},
    {"Acos", apply<Unary::acos>},
    {"Acosh", apply<Unary::acosh>},
    {"Add", combine<Binary::add>},
    {"And", combine<Binary::bit_and>},
    {"Asin", apply<Unary::asin>},
    {"Asinh", apply<Unary::asinh>},
    {"Atan", apply<Unary::atan>},
    {"Atanh", apply<Unary::atanh>},
    {"BitShift", bit_shift, "direction=LEFT|RIGHT"},
    {"BitwiseAnd", combine<Binary::bit_and>},
    {"BitwiseNot", bitwise_not},
    {"BitwiseOr", combine<Binary::bit_or>},
    {"BitwiseXor", combine<Binary::bit_xor>},
    {"Cast", cast_to, "to=element saturate round_mode"},
    {"CastLike", cast_like, "saturate round_mode"},
    {"Ceil", apply<Unary::ceil>},
    {"Celu", in_float32<celu>, "alpha"},
    {"Clip", clip, "min max", 1},
    {"Cos", apply<Unary::cos>},
    {"Cosh", apply<Unary::cosh>},
    {"Div", combine<Binary::divide>},
    {"Elu", in_float32<elu>, "alpha"},
    {"Equal", combine<Binary::equal>},
    {"Erf", apply<Unary::erf>},
    {"Exp", apply<Unary::exp>},
    {"Expm1", apply<Unary::expm1>},
    {"Floor", apply<Unary::floor>},
    {"GeGLU", in_float32<geglu>, "approximate=none|tanh"},
    {"Gelu", gelu, "approximate=none|tanh"},
    {"Greater", greater},
    {"GreaterOrEqual", greater_or_equal},
    {"HardSigmoid", in_float32<hard_sigmoid>, "alpha beta"},
    {"HardSwish", in_float32<hard_swish>},
    {"IsInf", is_inf, "detect_negative detect_positive"},
    {"IsNaN", is_nan},
    {"LeakyRelu", in_float32<leaky_relu>, "alpha"},
    {"Less", combine<Binary::less>},
    {"LessOrEqual", combine<Binary::less_equal>},
    {"Log", apply<Unary::log>},
    {"Log1p", apply<Unary::log1p>},
    {"Max", fold<Binary::maximum>},
    {"Mean", in_float32<average>},
    {"Min", fold<Binary::minimum>},
    {"Mish", in_float32<mish>},
    {"Mod", mod, "fmod"},
    {"Mul", combine<Binary::multiply>},
    {"Neg", apply<Unary::negate>},
    {"Not", negation},
    {"Or", combine<Binary::bit_or>},
    {"PRelu", prelu},
    {"Pow", to_the_power},
    {"Reciprocal", apply<Unary::reciprocal>},
    {"Relu", apply<Unary::relu>},
    {"Round", apply<Unary::round>},
    {"Selu", in_float32<selu>, "alpha gamma"},
    {"Shrink", in_float32<shrink>, "bias lambd"},
    {"Sigmoid", apply<Unary::logistic>},
    {"Sign", apply<Unary::sign>},
    {"Sin", apply<Unary::sin>},
    {"Sinh", apply<Unary::sinh>},
    {"Softplus", in_float32<softplus>},
    {"Softsign", in_float32<softsign>},
    {"Sqrt", apply<Unary::sqrt>},
    {"Sub", combine<Binary::subtract>},
    {"Sum", total},
    {"SwiGLU", in_float32<swiglu>, "alpha"},
    {"Swish", in_float32<swish>, "alpha"},
    {"Tan", apply<Unary::tan>},
    {"Tanh", apply<Unary::tanh>},
    {"ThresholdedRelu", in_float32<thresholded_relu>, "alpha"},
    {"Where", where},
    {"Xor", combine<Binary::bit_xor>},
};

}  // namespace

std::span<const Operator> arithmetic_operators() { return arithmetic_table; }

}  // namespace troupe::graph::importer
