// Fourier transforms, their windows, and mel filters.

#include <cmath>
#include <numbers>

#include "graph/onnx/operators.h"

namespace troupe::graph::importer {
namespace {

constexpr double turn = 2 * std::numbers::pi;

/// A transform of up to this length is one matrix product.
constexpr std::int64_t radix_max = 16;

/// Of a table of mel filters.
constexpr std::int64_t mel_entries_max = std::int64_t{1} << 24;

/// In float64, so that the quiet parts of a spectrum survive, under any precision.
struct Complex {
  Value real;
  Value imaginary;

  /// From a last axis of one part or two.
  static Complex of(Value x) {
    if (x.size(-1) != 1 && x.size(-1) != 2)
      refuse("the last axis of {} must have size 1 or 2", to_string(x.shape()));
    x = cast(x, ElementType::float64);
    const Value real = squeeze(slice(x, -1, 0, 1), -1);
    return {real, x.size(-1) == 2 ? squeeze(slice(x, -1, 1, 1), -1) : full(x.builder(), real.type(), 0)};
  }

  Value joined_as(ElementType element) const {
    return cast(concat({unsqueeze(real, -1), unsqueeze(imaginary, -1)}, -1), element);
  }

  Complex map(const std::function<Value(Value)>& function) const {
    return {function(real), function(imaginary)};
  }

  /// `multiply` is a product of real tensors.
  Complex times(const Complex& other, const std::function<Value(Value, Value)>& multiply) const {
    const Complex scaled = other.map([&](Value part) { return multiply(real, part); });
    if (uniform_number(imaginary) == 0) return scaled;
    return {scaled.real - multiply(imaginary, other.imaginary),
            scaled.imaginary + multiply(imaginary, other.real)};
  }
};

/// exp(direction * 2 pi i * row * column / length)
Complex roots_of_unity(Builder& builder, std::int64_t rows, std::int64_t columns, std::int64_t length,
                       int direction) {
  const Value steps = modulo(unsqueeze(iota(builder, rows), 1) * iota(builder, columns), length);
  const Value angles = cast(steps, ElementType::float64) * (direction * turn / static_cast<double>(length));
  return {unary(UnaryFunction::cos, angles), unary(UnaryFunction::sin, angles)};
}

/// The largest divisor that is a radix, or else the least.
std::int64_t first_factor(std::int64_t length) {
  for (std::int64_t factor = radix_max; factor > 1; --factor) {
    if (length % factor == 0) return factor;
  }
  for (std::int64_t factor = radix_max + 1; factor * factor <= length; ++factor) {
    if (length % factor == 0) return factor;
  }
  return length;
}

/// Along the last axis, by Cooley and Tukey. A prime length takes a product with the whole table.
Complex fourier(const Complex& x, int direction) {
  Builder& builder = x.real.builder();
  const Shape shape = x.real.shape();
  const std::int64_t length = shape.back();
  const std::int64_t radix = first_factor(length);
  if (radix == length)
    return x.times(roots_of_unity(builder, length, length, length, direction),
                   [](Value a, Value b) { return matmul(a, b); });

  const std::int64_t rest = length / radix;
  const auto turned = [](Value part) { return swap_axes(part, 1, 2); };
  const Complex columns =
      x.map([&](Value part) { return turned(reshape(part, {part.count() / length, radix, rest})); });
  const Complex twiddled =
      fourier(columns, direction)
          .times(roots_of_unity(builder, rest, radix, length, direction), std::multiplies{});
  return fourier(twiddled.map(turned), direction).map([&](Value part) {
    return reshape(turned(part), shape);
  });
}

/// Cuts the last axis, or fills it up with zeros.
Complex with_length(const Complex& x, std::int64_t length) {
  return x.map([&](Value part) {
    const Value kept = slice(part, -1, 0, std::min(length, part.size(-1)));
    return pad(kept, scalar_like(part, 0), with_size(part.shape(), part.rank() - 1, length),
               Shape(part.rank()));
  });
}

Results dft(const Call& call) {
  require_rank(call[0], 2, rank_max);
  const std::int64_t given =
      call.optional(2) ? integer_of(call[2]) : call.integer("axis", call.opset < 20 ? 1 : -2);
  const std::int64_t axis = normalize_axis(given, call[0].rank());
  const bool inverts = call.flag("inverse");
  const bool is_one_sided = call.flag("onesided");
  Complex x = Complex::of(call[0]).map([&](Value part) { return move_axis(part, axis, -1); });
  const std::int64_t size = x.real.size(-1);
  const std::int64_t length = checked_extent("dft_length",
                                             call.optional(1)          ? integer_of(call[1])
                                             : inverts && is_one_sided ? 2 * (size - 1)
                                                                       : size,
                                             1);
  if (inverts && is_one_sided) {
    // Each frequency but the first and the middle one stands for its mirror image too.
    const Value frequencies = iota(call.builder, length / 2 + 1);
    const Value copies = cast(less(0, frequencies) & less(frequencies * 2, length), ElementType::float64) + 1;
    x = with_length(x, length / 2 + 1).map([&](Value part) { return part * copies; });
  }
  x = fourier(with_length(x, length), inverts ? 1 : -1).map([&](Value part) {
    return move_axis(inverts        ? part / length
                     : is_one_sided ? slice(part, -1, 0, length / 2 + 1)
                                    : part,
                     -1, axis);
  });
  return inverts && is_one_sided ? cast(unsqueeze(x.real, -1), call[0].element())
                                 : x.joined_as(call[0].element());
}

Results stft(const Call& call) {
  require_rank(call[0], 2, 3);
  const Value signal = call[0].rank() == 2 ? unsqueeze(call[0], 2) : call[0];
  const std::optional<Value> window = call.optional(2);
  const std::int64_t step = checked_extent("frame_step", integer_of(call[1]), 1);
  const std::int64_t length = checked_extent("frame_length",
                                             call.optional(3) ? integer_of(call[3])
                                             : window         ? window->count()
                                                              : signal.size(1),
                                             1);
  if (length > signal.size(1))
    refuse("a frame of {} is longer than the signal {}", length, to_string(signal.shape()));

  const Value starts = iota(call.builder, (signal.size(1) - length) / step + 1) * step;
  Value frames =
      cast(gather(signal, unsqueeze(starts, 1) + iota(call.builder, length), 1), ElementType::float64);
  if (window) frames = frames * reshape(cast(*window, ElementType::float64), {length, 1});
  const std::int64_t frequencies = call.flag("onesided", true) ? length / 2 + 1 : length;
  return with_length(fourier(Complex::of(frames), -1), frequencies).joined_as(signal.element());
}

/// The sum of each coefficient times the cosine of its multiple of the angle.
Value cosine_window(const Call& call, std::initializer_list<double> coefficients) {
  const std::int64_t size = checked_extent("size", integer_of(call[0]), 0);
  const std::int64_t period = call.flag("periodic", true) ? size : size - 1;
  const Value angles = iota(call.builder, size, ElementType::float64) * (turn / static_cast<double>(period));
  std::optional<Value> total;
  for (int multiple = 0; const double coefficient : coefficients)
    accumulate(total, unary(UnaryFunction::cos, angles * multiple++) * coefficient);
  return cast(*total, call.element("output_datatype", ElementType::float32));
}

Results hann_window(const Call& call) { return cosine_window(call, {0.5, -0.5}); }
Results hamming_window(const Call& call) { return cosine_window(call, {25.0 / 46, -21.0 / 46}); }
Results blackman_window(const Call& call) { return cosine_window(call, {0.42, -0.5, 0.08}); }

/// Triangles whose corners are evenly spaced in mels, and rounded down to whole frequencies.
Results mel_weight_matrix(const Call& call) {
  const std::int64_t filters = checked_extent("num_mel_bins", integer_of(call[0]), 1);
  const std::int64_t length = checked_extent("dft_length", integer_of(call[1]), 1);
  if (filters * length > mel_entries_max)
    refuse("{} filters for a length of {} are too many", filters, length);
  const auto mels_of = [&](std::size_t input) { return 2595 * std::log10(1 + real_of(call[input]) / 700); };
  const double lowest = mels_of(3);
  const double step = (mels_of(4) - lowest) / static_cast<double>(filters + 2);
  const Value hertz =
      (power(10, (iota(call.builder, filters + 2, ElementType::float64) * step + lowest) / 2595) - 1) * 700;
  const Value corners = floor(hertz * (length + 1) / real_of(call[2]));

  const Value frequencies = unsqueeze(iota(call.builder, length / 2 + 1, ElementType::float64), 1);
  const Value peak = slice(corners, 0, 1, filters);
  const Value foot =
      select(less(frequencies, peak), slice(corners, 0, 0, filters), slice(corners, 0, 2, filters));
  const Value weights = select(equal(frequencies, peak), scalar_like(peak, 1),
                               relu(1 - abs(frequencies - peak) / abs(foot - peak)));
  return cast(weights, call.element("output_datatype", ElementType::float32));
}

constexpr Operator signal_table[] = {
    {"BlackmanWindow", blackman_window, "output_datatype=element periodic"},
    {"DFT", dft, "axis inverse onesided"},
    {"HammingWindow", hamming_window, "output_datatype=element periodic"},
    {"HannWindow", hann_window, "output_datatype=element periodic"},
    {"MelWeightMatrix", mel_weight_matrix, "output_datatype=element", 0},
    {"STFT", stft, "onesided", 1},
};

}  // namespace

std::span<const Operator> signal_operators() { return signal_table; }

}  // namespace troupe::graph::importer
