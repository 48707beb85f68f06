#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "kernels/portable/storage.h"
#include "kernels/primitives.h"

// The arithmetic of single values, in float, double, int64 or uint64.
namespace troupe::kernels::portable {

inline constexpr double sqrt_half = 0.70710678118654752440;
inline constexpr double normal_density_at_zero = 0.39894228040143267794;
inline constexpr double gelu_tanh_scale = 0.79788456080286535588;
inline constexpr double gelu_tanh_cubic = 0.044715;

template <class T>
TROUPE_HOST_DEVICE inline T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TROUPE_HOST_DEVICE inline bool is_nan(T x) {
  if constexpr (std::is_floating_point_v<T>) return std::isnan(x);
  return false;
}

template <class T>
TROUPE_HOST_DEVICE inline bool is_negative(T x) {
  if constexpr (std::is_signed_v<T>) return x < 0;
  return false;
}

/// The type whose sums and products wrap around instead of being undefined.
template <class T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;

template <class T>
TROUPE_HOST_DEVICE inline T plus(T a, T b) {
  return T(Wrapping<T>(a) + Wrapping<T>(b));
}

template <class T>
TROUPE_HOST_DEVICE inline T minus(T a, T b) {
  return T(Wrapping<T>(a) - Wrapping<T>(b));
}

template <class T>
TROUPE_HOST_DEVICE inline T times(T a, T b) {
  return T(Wrapping<T>(a) * Wrapping<T>(b));
}

template <class T>
TROUPE_HOST_DEVICE inline T logistic(T x) {
  const T small = std::exp(-std::fabs(x));
  return (x < 0 ? small : 1) / (1 + small);
}

/// The functions that networks spend their time in.
template <class T>
TROUPE_HOST_DEVICE inline T activate(UnaryFunction function, T x) {
  if (function == UnaryFunction::gelu || function == UnaryFunction::gelu_derivative) {
    const T below = std::erfc(x * T(-sqrt_half)) / 2;
    if (function == UnaryFunction::gelu) return x * below;
    return below + x * T(normal_density_at_zero) * std::exp(x * x / -2);
  }
  if (function == UnaryFunction::logistic) return logistic(x);
  // (1 + tanh(u)) / 2 is logistic(2u), which keeps its precision far below 0.
  const T gate = logistic(T(2 * gelu_tanh_scale) * x * (1 + T(gelu_tanh_cubic) * x * x));
  if (function == UnaryFunction::gelu_tanh) return x * gate;
  return gate + gate * (1 - gate) * x * T(2 * gelu_tanh_scale) * (1 + T(3 * gelu_tanh_cubic) * x * x);
}

template <class T>
TROUPE_HOST_DEVICE inline T apply_floating(UnaryFunction function, T x) {
  switch (function) {
    case UnaryFunction::negate: return -x;
    case UnaryFunction::absolute: return std::fabs(x);
    case UnaryFunction::sign: return x > 0 ? 1 : x < 0 ? -1 : x;
    case UnaryFunction::relu: return x < 0 ? 0 : x;
    case UnaryFunction::floor: return std::floor(x);
    case UnaryFunction::ceil: return std::ceil(x);
    case UnaryFunction::round: return std::rint(x);
    case UnaryFunction::reciprocal: return 1 / x;
    case UnaryFunction::sqrt: return std::sqrt(x);
    case UnaryFunction::exp: return std::exp(x);
    case UnaryFunction::expm1: return std::expm1(x);
    case UnaryFunction::log: return std::log(x);
    case UnaryFunction::log1p: return std::log1p(x);
    case UnaryFunction::erf: return std::erf(x);
    case UnaryFunction::sin: return std::sin(x);
    case UnaryFunction::cos: return std::cos(x);
    case UnaryFunction::tan: return std::tan(x);
    case UnaryFunction::asin: return std::asin(x);
    case UnaryFunction::acos: return std::acos(x);
    case UnaryFunction::atan: return std::atan(x);
    case UnaryFunction::sinh: return std::sinh(x);
    case UnaryFunction::cosh: return std::cosh(x);
    case UnaryFunction::tanh: return std::tanh(x);
    case UnaryFunction::asinh: return std::asinh(x);
    case UnaryFunction::acosh: return std::acosh(x);
    case UnaryFunction::atanh: return std::atanh(x);
    default: return activate(function, x);
  }
}

template <class T>
TROUPE_HOST_DEVICE inline T apply(UnaryFunction function, T x) {
  if constexpr (std::is_floating_point_v<T>) {
    return apply_floating(function, x);
  } else {
    switch (function) {
      case UnaryFunction::negate: return minus(T(0), x);
      case UnaryFunction::absolute: return is_negative(x) ? minus(T(0), x) : x;
      case UnaryFunction::sign: return is_negative(x) ? T(-1) : T(x != 0);
      default: return is_negative(x) ? 0 : x;
    }
  }
}

template <class T>
TROUPE_HOST_DEVICE inline T quotient_of(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (b == 0) return 0;
    if (std::is_signed_v<T> && b == T(-1)) return minus(T(0), a);
  }
  return a / b;
}

template <class T>
TROUPE_HOST_DEVICE inline T remainder_of(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return b == 0 || (std::is_signed_v<T> && b == T(-1)) ? 0 : a % b;
  } else {
    return std::fmod(a, b);
  }
}

template <class T>
TROUPE_HOST_DEVICE inline T power_of(T base, T exponent) {
  if constexpr (std::is_integral_v<T>) {
    if (is_negative(exponent) && base != 1 && base != T(-1)) return 0;
    T result = 1;
    for (auto bits = static_cast<std::uint64_t>(exponent); bits != 0; bits >>= 1U, base = times(base, base)) {
      if ((bits & 1U) != 0) result = times(result, base);
    }
    return result;
  } else {
    return exponent == 2 ? base * base : exponent == 3 ? base * base * base : std::pow(base, exponent);
  }
}

template <class T>
TROUPE_HOST_DEVICE inline T apply_bitwise(BinaryFunction function, T a, T b) {
  const bool shifts_out = static_cast<std::uint64_t>(b) > 63;
  switch (function) {
    case BinaryFunction::bit_and: return a & b;
    case BinaryFunction::bit_or: return a | b;
    case BinaryFunction::bit_xor: return a ^ b;
    case BinaryFunction::shift_left: return shifts_out ? 0 : T(static_cast<std::uint64_t>(a) << b);
    default: return shifts_out ? T(is_negative(a) ? -1 : 0) : a >> b;
  }
}

template <class T>
TROUPE_HOST_DEVICE inline T combine(Reduction reduction, T a, T b) {
  switch (reduction) {
    case Reduction::sum: return plus(a, b);
    case Reduction::product: return times(a, b);
    case Reduction::minimum: return b < a || is_nan(b) ? b : a;
    case Reduction::maximum: return b > a || is_nan(b) ? b : a;
    default: return b;
  }
}

/// Any function but a comparison.
template <class T>
TROUPE_HOST_DEVICE inline T apply(BinaryFunction function, T a, T b) {
  switch (function) {
    case BinaryFunction::add: return plus(a, b);
    case BinaryFunction::subtract: return minus(a, b);
    case BinaryFunction::multiply: return times(a, b);
    case BinaryFunction::divide: return quotient_of(a, b);
    case BinaryFunction::remainder:
    case BinaryFunction::modulo: {
      const T rest = remainder_of(a, b);
      const bool crosses =
          function == BinaryFunction::modulo && rest != 0 && is_negative(rest) != is_negative(b);
      return crosses ? rest + b : rest;
    }
    case BinaryFunction::power: return power_of(a, b);
    case BinaryFunction::minimum: return combine(Reduction::minimum, a, b);
    case BinaryFunction::maximum: return combine(Reduction::maximum, a, b);
    default:
      if constexpr (std::is_integral_v<T>) return apply_bitwise(function, a, b);
      return 0;
  }
}

template <class T>
TROUPE_HOST_DEVICE inline bool compare(BinaryFunction function, T a, T b) {
  return function == BinaryFunction::equal ? a == b : function == BinaryFunction::less ? a < b : a <= b;
}

/// What folding nothing gives.
template <class T>
TROUPE_HOST_DEVICE inline T identity_of(Reduction reduction, ElementType element) {
  if (reduction == Reduction::sum) return 0;
  if (reduction == Reduction::product) return 1;
  const bool wants_highest = reduction == Reduction::minimum;
  if constexpr (std::is_floating_point_v<T>) {
    return wants_highest ? T(INFINITY) : T(-INFINITY);
  } else {
    const std::uint64_t ones =
        element == ElementType::boolean ? 1 : UINT64_MAX >> (64 - 8 * byte_width(element));
    if (is_signed_integer(element)) return T(wants_highest ? ones >> 1U : ~(ones >> 1U));
    return T(wants_highest ? ones : 0);
  }
}

/// An unsigned number that orders as the value does, with both zeros equal and NaN above all.
template <class T>
TROUPE_HOST_DEVICE inline std::uint64_t order_key(T value) {
  constexpr std::uint64_t top = std::uint64_t{1} << 63U;
  if constexpr (std::is_floating_point_v<T>) {
    if (is_nan(value)) return UINT64_MAX;
    const auto bits = same_bits<std::uint64_t>(static_cast<double>(value));
    return value < 0 ? ~bits : bits | top;
  } else {
    return static_cast<std::uint64_t>(value) ^ (std::is_signed_v<T> ? top : 0);
  }
}

/// One step of the SplitMix64 generator.
TROUPE_HOST_DEVICE inline std::uint64_t scramble(std::uint64_t bits) {
  bits += 0x9e3779b97f4a7c15U;
  bits = (bits ^ bits >> 30U) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ bits >> 27U) * 0x94d049bb133111ebU;
  return bits ^ bits >> 31U;
}

}  // namespace troupe::kernels::portable
