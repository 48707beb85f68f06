// Functions of whole vectors, within a few units in the last place. vectors.cpp includes this once for each
// instruction set. The polynomials are minimax fits of relative error, highest power first.

using Tag = hn::ScalableTag<float>;
using Vector = hn::Vec<Tag>;
using Count = std::int64_t;

inline constexpr Tag tag;
inline constexpr Count lanes = hn::MaxLanes(tag);

HWY_INLINE Vector all(double value) { return hn::Set(tag, static_cast<float>(value)); }

template <class... Lower>
HWY_INLINE Vector polynomial(Vector x, double highest, Lower... lower) {
  Vector total = all(highest);
  ((total = hn::MulAdd(total, x, all(lower))), ...);
  return total;
}

// The instructions for a minimum and a maximum do not agree on NaN.
HWY_INLINE Vector minimum_of(Vector a, Vector b) {
  return hn::IfThenElse(hn::Or(hn::Lt(b, a), hn::IsNaN(b)), b, a);
}
HWY_INLINE Vector maximum_of(Vector a, Vector b) {
  return hn::IfThenElse(hn::Or(hn::Gt(b, a), hn::IsNaN(b)), b, a);
}

/// Adding 1.5 * 2^23 to a number leaves the nearest integer in the low bits. This moves it into an exponent.
HWY_INLINE Vector power_of_two(Vector rounded) {
  return hn::BitCast(tag, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Tag>{}, rounded)));
}

/// exp(x) * 2^shift, where that is a normal float.
HWY_INLINE Vector scaled_exp(Vector x, Vector shift) {
  const Vector rounder = hn::Add(all(0x1.8p23 + 127), shift);
  const Vector rounded = hn::MulAdd(x, all(1.4426950408889634), rounder);
  const Vector octaves = hn::Sub(rounded, rounder);
  const Vector rest = hn::MulAdd(octaves, all(2.12194440e-4), hn::MulAdd(octaves, all(-0.693359375), x));
  return hn::Mul(power_of_two(rounded),
                 polynomial(rest, 0.00138888688, 0.00836915651, 0.0416671386, 0.166665054, 0.5, 1.0, 1.0));
}

/// For x up to 0. What would be subnormal is 0.
HWY_INLINE Vector decay_of(Vector x) {
  return hn::IfThenZeroElse(hn::Lt(x, all(-87.3)), scaled_exp(x, all(0)));
}

HWY_INLINE Vector exp_of(Vector x) {
  const auto falls = hn::Lt(x, all(0));
  const Vector scaled = scaled_exp(minimum_of(all(89), x), hn::IfThenElse(falls, all(64), all(-64)));
  return hn::IfThenZeroElse(hn::Lt(x, all(-104)),
                            hn::Mul(scaled, hn::IfThenElse(falls, all(0x1p-64), all(0x1p64))));
}

HWY_INLINE Vector logistic_of(Vector x) {
  const Vector small = decay_of(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, all(0)), small, all(1)), hn::Add(all(1), small));
}

HWY_INLINE Vector tanh_of(Vector x) {
  const Vector series =
      polynomial(hn::Mul(x, x), -0.00623555696, 0.0210396735, -0.0538427067, 0.133324607, -0.33333311, 1.0);
  const Vector small = decay_of(hn::Mul(hn::Abs(x), all(-2)));
  const Vector far = hn::Div(hn::Sub(all(1), small), hn::Add(all(1), small));
  return hn::IfThenElse(hn::Lt(hn::Abs(x), all(0.55)), hn::Mul(x, series), hn::CopySign(far, x));
}

/// erfc(z) / exp(-z^2), for z = stretch * |x|.
HWY_INLINE Vector scaled_erfc(Vector x, double stretch) {
  const Vector t = hn::Div(all(1), hn::MulAdd(hn::Abs(x), all(0.4 * stretch), all(1)));
  return hn::Mul(t, polynomial(t, 0.0402677664, -0.135472387, 0.073844792, 0.0997265919, 0.0715103426,
                               0.196962174, 0.200958797, 0.226575681, 0.2256263));
}

HWY_INLINE Vector erf_of(Vector x) {
  const Vector square = hn::Mul(x, x);
  const Vector series = polynomial(square, -0.000674951257, 0.00511434545, -0.0268346245, 0.112833766,
                                   -0.376126188, 1.12837917);
  const Vector far = hn::NegMulAdd(decay_of(hn::Neg(square)), scaled_erfc(x, 1), all(1));
  return hn::IfThenElse(hn::Lt(hn::Abs(x), all(0.75)), hn::Mul(x, series), hn::CopySign(far, x));
}

/// exp(-x^2 / 2) / 2, or 0 where that would be subnormal. The square has been rounded already, so one step
/// takes it to octaves.
HWY_INLINE Vector half_bell_of(Vector x) {
  const Vector square = hn::Mul(x, x);
  const Vector slope = all(-0.5 * std::numbers::log2e);
  const Vector rounder = all(0x1.8p23 + 126);
  const Vector rounded = hn::MulAdd(square, slope, rounder);
  const Vector rest = hn::MulAdd(square, slope, hn::Sub(rounder, rounded));
  const Vector power = polynomial(rest, 0.000154035081, 0.00133908762, 0.00961823805, 0.0555035716,
                                  0.240226507, 0.693147181, 1.0);
  return hn::IfThenZeroElse(hn::Gt(square, all(172)), hn::Mul(power, power_of_two(rounded)));
}

template <bool Derivative>
HWY_INLINE Vector gelu_of(Vector x) {
  const Vector half_bell = half_bell_of(x);
  const Vector tail = hn::Mul(half_bell, scaled_erfc(x, portable::sqrt_half));
  const Vector below = hn::IfThenElse(hn::Lt(x, all(0)), tail, hn::Sub(all(1), tail));
  return Derivative ? hn::MulAdd(hn::Mul(x, half_bell), all(2 * portable::normal_density_at_zero), below)
                    : hn::Mul(x, below);
}

template <bool Derivative>
HWY_INLINE Vector gelu_tanh_of(Vector x) {
  constexpr double linear = 2 * portable::gelu_tanh_scale;
  constexpr double cubic = linear * portable::gelu_tanh_cubic;
  const Vector square = hn::Mul(x, x);
  const Vector gate = logistic_of(hn::Mul(x, polynomial(square, cubic, linear)));
  const Vector gated = hn::Mul(x, gate);
  if (!Derivative) return gated;
  return hn::MulAdd(hn::Mul(gated, hn::Sub(all(1), gate)), polynomial(square, 3 * cubic, linear), gate);
}
