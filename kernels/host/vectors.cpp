#include "kernels/host/vectors.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numbers>
#include <utility>

#include "kernels/contracts.h"
#include "kernels/host/matrix_tiles.h"
#include "kernels/pages.h"
#include "kernels/portable/dequantize.h"

#ifdef __aarch64__
#include <sys/auxv.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

// Highway compiles this file once for each instruction set. Those of no fixed width cannot hold a tile in an
// array, and the older ones of x86 are not worth their compile time.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#define HWY_TARGET_INCLUDE "kernels/host/vectors.cpp"
// clang-format off
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace troupe::kernels::host::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

#include "kernels/host/vector_math.inc"
#include "kernels/host/vector_moves.inc"
#include "kernels/host/vector_products.inc"
#include "kernels/host/vector_windows.inc"

/// The last, partial vector of a run.
HWY_NOINLINE Vector get_some(const float* from, Count count, float filler) {
  float padded[lanes];
  for (Count i = 0; i < lanes; ++i) padded[i] = i < count ? from[i] : filler;
  return get(padded);
}

HWY_NOINLINE void put_some(Vector value, Count count, float* to) {
  float padded[lanes];
  put(value, padded);
  std::copy_n(padded, count, to);
}

template <class Function, class... Inputs>
HWY_INLINE void transform(Count count, float* output, Function function, Inputs... inputs) {
  Count i = 0;
  for (; i + lanes <= count; i += lanes) put(function(get(inputs + i)...), output + i);
  if (i < count) put_some(function(get_some(inputs + i, count - i, 1)...), count - i, output + i);
}

/// Folds `term` of each element. `term` must give the identity for `filler`.
template <class Term, class Join>
HWY_INLINE float accumulate(const float* x, Count count, float filler, Term term, Join join) {
  const Vector identity = term(all(filler));
  Vector a = identity, b = identity, c = identity, d = identity;
  Count i = 0;
  for (; i + 4 * lanes <= count; i += 4 * lanes) {
    a = join(a, term(get(x + i)));
    b = join(b, term(get(x + i + lanes)));
    c = join(c, term(get(x + i + 2 * lanes)));
    d = join(d, term(get(x + i + 3 * lanes)));
  }
  for (; i + lanes <= count; i += lanes) a = join(a, term(get(x + i)));
  if (i < count) b = join(b, term(get_some(x + i, count - i, filler)));

  Vector total = join(join(a, b), join(c, d));
  for (Count distance = lanes / 2; distance > 0; distance /= 2) {
    const hn::RebindToSigned<Tag> integers;
    const auto partners = hn::Xor(hn::Iota(integers, 0), hn::Set(integers, distance));
    total = join(total, hn::TableLookupLanes(total, hn::IndicesFromVec(tag, partners)));
  }
  return hn::GetLane(total);
}

HWY_INLINE Vector plus(Vector a, Vector b) { return hn::Add(a, b); }

/// The sum of `term` over the elements of some runs. What it gives past their end is dropped. Blocks are
/// added in float64, since in a vocabulary's softmax most terms are too small to move a float32 total.
template <class Term, class... Inputs>
HWY_INLINE float sum_of(Count count, Term term, Inputs... inputs) {
  double total = 0;
  for (Count i = 0; i < count;) {
    const Count end = std::min(count, i + 64 * lanes);
    Vector even = all(0);
    Vector odd = all(0);
    for (; i + 2 * lanes <= end; i += 2 * lanes) {
      even = plus(even, term(get(inputs + i)...));
      odd = plus(odd, term(get(inputs + i + lanes)...));
    }
    for (; i < end; i += lanes) {
      const auto is_inside = hn::FirstN(tag, end - i);
      even = plus(even, hn::IfThenElseZero(is_inside, term(get_some(inputs + i, end - i, 0)...)));
    }
    total += hn::GetLane(hn::SumOfLanes(tag, plus(even, odd)));
  }
  return static_cast<float>(total);
}

// A lambda has to be told the instruction set of its own.
#define TROUPE_OF_X(expression) [&](Vector x) HWY_ATTR { return expression; }
#define TROUPE_OF_A_B(expression) [&](Vector a, Vector b) HWY_ATTR { return expression; }

void unary(UnaryFunction function, const float* input, Count count, float* output) {
  const auto run = [&](auto body) HWY_ATTR { transform(count, output, body, input); };
  switch (function) {
    case UnaryFunction::negate: return run(TROUPE_OF_X(hn::Neg(x)));
    case UnaryFunction::absolute: return run(TROUPE_OF_X(hn::Abs(x)));
    case UnaryFunction::relu: return run(TROUPE_OF_X(rectified(x)));
    case UnaryFunction::round: return run(TROUPE_OF_X(hn::Round(x)));
    case UnaryFunction::reciprocal: return run(TROUPE_OF_X(hn::Div(all(1), x)));
    case UnaryFunction::sqrt: return run(TROUPE_OF_X(hn::Sqrt(x)));
    case UnaryFunction::exp: return run(TROUPE_OF_X(exp_of(x)));
    case UnaryFunction::logistic: return run(TROUPE_OF_X(logistic_of(x)));
    case UnaryFunction::erf: return run(TROUPE_OF_X(erf_of(x)));
    case UnaryFunction::tanh: return run(TROUPE_OF_X(tanh_of(x)));
    case UnaryFunction::gelu: return run(TROUPE_OF_X(gelu_of<false>(x)));
    case UnaryFunction::gelu_derivative: return run(TROUPE_OF_X(gelu_of<true>(x)));
    case UnaryFunction::gelu_tanh: return run(TROUPE_OF_X(gelu_tanh_of<false>(x)));
    default: return run(TROUPE_OF_X(gelu_tanh_of<true>(x)));
  }
}

/// Gives `run` any function but a power.
template <class Run>
HWY_INLINE void with_binary(BinaryFunction function, Run run) {
  switch (function) {
    case BinaryFunction::add: return run(TROUPE_OF_A_B(hn::Add(a, b)));
    case BinaryFunction::subtract: return run(TROUPE_OF_A_B(hn::Sub(a, b)));
    case BinaryFunction::multiply: return run(TROUPE_OF_A_B(hn::Mul(a, b)));
    case BinaryFunction::divide: return run(TROUPE_OF_A_B(hn::Div(a, b)));
    case BinaryFunction::minimum: return run(TROUPE_OF_A_B(minimum_of(a, b)));
    case BinaryFunction::maximum: return run(TROUPE_OF_A_B(maximum_of(a, b)));
    case BinaryFunction::equal: return run(TROUPE_OF_A_B(hn::IfThenElseZero(hn::Eq(a, b), all(1))));
    case BinaryFunction::less: return run(TROUPE_OF_A_B(hn::IfThenElseZero(hn::Lt(a, b), all(1))));
    default: return run(TROUPE_OF_A_B(hn::IfThenElseZero(hn::Le(a, b), all(1))));
  }
}

void binary(BinaryFunction function, const float* left, const float* right, Count count, float* output) {
  if (function != BinaryFunction::power)
    return with_binary(function, [&](auto body) HWY_ATTR { transform(count, output, body, left, right); });
  for (Count i = 0; i < count; ++i) output[i] = portable::power_of(left[i], right[i]);
}

void binary_with_number(BinaryFunction function, const float* left, float right, Count count, float* output) {
  with_binary(function,
              [&](auto body) HWY_ATTR { transform(count, output, TROUPE_OF_X(body(x, all(right))), left); });
}

void select(const float* condition, const float* if_true, const float* if_false, Count count, float* output) {
  const auto choose = [](Vector x, Vector a, Vector b)
                          HWY_ATTR { return hn::IfThenElse(hn::Eq(x, all(0)), b, a); };
  transform(count, output, choose, condition, if_true, if_false);
}

float fold(Reduction reduction, const float* input, Count count) {
  const auto identity = portable::identity_of<float>(reduction, ElementType::float32);
  const auto run = [&](auto join)
                       HWY_ATTR { return accumulate(input, count, identity, TROUPE_OF_X(x), join); };
  switch (reduction) {
    case Reduction::sum: return sum_of(count, TROUPE_OF_X(x), input);
    case Reduction::product: return run(TROUPE_OF_A_B(hn::Mul(a, b)));
    case Reduction::minimum: return run(TROUPE_OF_A_B(minimum_of(a, b)));
    default: return run(TROUPE_OF_A_B(maximum_of(a, b)));
  }
}

void softmax(bool logarithm, const float* input, Count count, float* output) {
  // The maximum may drop a NaN, since the sum will not.
  const Vector peak = all(accumulate(input, count, -INFINITY, TROUPE_OF_X(x), TROUPE_OF_A_B(hn::Max(a, b))));
  const auto weight = TROUPE_OF_X(decay_of(hn::Sub(x, peak)));
  if (logarithm) {
    const Vector offset = all(std::log(sum_of(count, weight, input)));
    transform(count, output, TROUPE_OF_X(hn::Sub(hn::Sub(x, peak), offset)), input);
  } else {
    transform(count, output, weight, input);
    const Vector factor = all(1 / fold(Reduction::sum, output, count));
    transform(count, output, TROUPE_OF_X(hn::Mul(x, factor)), output);
  }
}

void normalize(const Normalize& settings, const float* input, const float* scale, const float* bias,
               Count count, float* output) {
  const float mean = settings.centered ? fold(Reduction::sum, input, count) / static_cast<float>(count) : 0;
  const auto centered = TROUPE_OF_X(hn::Sub(x, all(mean)));
  const float squares = accumulate(input, count, mean, TROUPE_OF_X(hn::Mul(centered(x), centered(x))),
                                   TROUPE_OF_A_B(hn::Add(a, b)));
  const Vector factor = all(1 / std::sqrt(squares / static_cast<float>(count) + settings.epsilon));
  const auto scaled = TROUPE_OF_A_B(hn::Mul(hn::Mul(centered(a), factor), b));
  if (bias == nullptr) return transform(count, output, scaled, input, scale);
  const auto shifted = [&](Vector x, Vector a, Vector b) HWY_ATTR { return hn::Add(scaled(x, a), b); };
  transform(count, output, shifted, input, scale, bias);
}

#include "kernels/host/vector_fusions.inc"
#include "kernels/host/vector_quantized.inc"
#include "kernels/host/vector_words.inc"

#undef TROUPE_OF_X
#undef TROUPE_OF_A_B

void update(const portable::Coefficients<float>& coefficients, float* gradients, float* firsts,
            float* seconds, Count count, float* weights) {
  const portable::Coefficients<float> c = coefficients;  // A copy that the stores cannot change.
  for (Count i = 0; i < count; i += lanes) {
    const Count rest = count - i;
    const auto read = [&](float* run)
                          HWY_ATTR { return rest >= lanes ? get(run + i) : get_some(run + i, rest, 1); };
    const auto write = [&](Vector value, float* run)
                           HWY_ATTR { rest >= lanes ? put(value, run + i) : put_some(value, rest, run + i); };
    Vector weight = read(weights);
    const Vector gradient =
        hn::MulAdd(weight, all(c.penalty), hn::Mul(read(gradients), all(c.gradient_factor)));
    const Vector kept = firsts == nullptr ? all(0) : hn::Mul(read(firsts), all(c.first_keep));
    const Vector first = hn::MulAdd(gradient, all(c.first_take), kept);
    Vector direction = c.looks_ahead ? hn::MulAdd(first, all(c.first_keep), gradient) : first;
    if (seconds != nullptr) {
      const Vector second = hn::MulAdd(hn::Mul(gradient, all(c.second_take)), gradient,
                                       hn::Mul(read(seconds), all(c.second_keep)));
      write(second, seconds);
      weight = hn::Mul(weight, all(c.shrinkage));
      direction = hn::Div(first, hn::MulAdd(hn::Sqrt(second), all(c.second_correction), all(c.epsilon)));
    }
    if (firsts != nullptr) write(first, firsts);
    write(hn::NegMulAdd(direction, all(c.step_size), weight), weights);
    write(all(0), gradients);
  }
}

const Vectors* table() {
  static constexpr Vectors vectors{widen,
                                   narrow,
                                   copy_runs,
                                   transpose,
                                   unary,
                                   binary,
                                   binary_with_number,
                                   select,
                                   fold,
                                   softmax,
                                   normalize,
                                   update,
                                   tile_columns,
                                   deal,
                                   deal_rows,
                                   multiply,
                                   multiply_by_rows,
                                   multiply_by_columns,
                                   spread_filters,
                                   spread_patches,
                                   gather_patches,
                                   exponentiate,
                                   scale_run,
                                   softmax_gradient,
                                   normalize_gradient,
                                   panel_columns,
                                   multiply_panels,
                                   multiply_pages,
                                   round_row,
                                   multiply_rounded,
                                   multiply_unrounded,
                                   widen_codes,
                                   word_unit,
                                   make_words,
                                   correct_sums,
                                   are_small_codes};
  return &vectors;
}

}  // namespace
}  // namespace troupe::kernels::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe::kernels::host {

HWY_EXPORT(table);

const Vectors& best_vectors() { return *HWY_DYNAMIC_DISPATCH(table)(); }

}  // namespace troupe::kernels::host
#endif
