// The rows of the fused primitives, and the products of blocked attention. vectors.cpp includes this once for
// each instruction set.

/// What a softmax subtracts. It may drop a NaN, since the sum will not.
HWY_INLINE float shift_of(const float* scores, Count count) {
  const float peak = accumulate(scores, count, -INFINITY, TROUPE_OF_X(x), TROUPE_OF_A_B(hn::Max(a, b)));
  return peak == -INFINITY ? 0 : peak;
}

Exponentials exponentiate(const float* scores, float scale, Count count, float* output) {
  const float shift = shift_of(scores, count);
  const auto weight = TROUPE_OF_X(decay_of(hn::Mul(hn::Sub(x, all(shift)), all(scale))));
  if (output == nullptr) return {shift * scale, sum_of(count, weight, scores)};
  transform(count, output, weight, scores);
  return {shift * scale, sum_of(count, TROUPE_OF_X(x), output)};
}

void scale_run(const float* input, float factor, const float* addend, Count count, float* output) {
  if (addend == nullptr) return transform(count, output, TROUPE_OF_X(hn::Mul(x, all(factor))), input);
  transform(count, output, TROUPE_OF_A_B(hn::MulAdd(a, all(factor), b)), input, addend);
}

void softmax_gradient(const SoftmaxGradient& settings, const float* y, const float* dy, Count count,
                      float* output) {
  const Vector factor = all(settings.factor);
  if (settings.logarithm) {
    const Vector total = all(sum_of(count, TROUPE_OF_X(x), dy));
    transform(count, output, TROUPE_OF_A_B(hn::Mul(hn::NegMulAdd(exp_of(a), total, b), factor)), y, dy);
  } else {
    const Vector total = all(sum_of(count, TROUPE_OF_A_B(hn::Mul(a, b)), y, dy));
    transform(count, output, TROUPE_OF_A_B(hn::Mul(hn::Mul(hn::Sub(b, total), a), factor)), y, dy);
  }
}

void normalize_gradient(const NormalizeGradient& settings, const float* input, const float* dy,
                        const float* scale, const float* addend, Count count, float* output) {
  const auto length = static_cast<float>(count);
  const bool is_centered = settings.normalize.centered;
  const Vector mean = all(is_centered ? sum_of(count, TROUPE_OF_X(x), input) / length : 0);
  const auto centered = TROUPE_OF_X(hn::Sub(x, mean));
  const float variance = sum_of(count, TROUPE_OF_X(hn::Mul(centered(x), centered(x))), input) / length;
  const Vector factor = all(1 / std::sqrt(variance + settings.normalize.epsilon));
  const auto normalized = TROUPE_OF_X(hn::Mul(centered(x), factor));
  if (settings.gives_scale_terms) {
    return transform(count, output, TROUPE_OF_A_B(hn::Mul(normalized(a), b)), input, dy);
  }

  const auto along = [&](Vector x, Vector a, Vector b)
                         HWY_ATTR { return hn::Mul(normalized(x), hn::Mul(a, b)); };
  const Vector shift = all(is_centered ? sum_of(count, TROUPE_OF_A_B(hn::Mul(a, b)), dy, scale) / length : 0);
  const Vector slope = all(sum_of(count, along, input, dy, scale) / length);
  const auto gradient = [&](Vector x, Vector a, Vector b) HWY_ATTR {
    return hn::Mul(hn::NegMulAdd(normalized(x), slope, hn::MulSub(a, b, shift)), factor);
  };
  if (addend == nullptr) return transform(count, output, gradient, input, dy, scale);
  const auto added = [&](Vector x, Vector a, Vector b, Vector c)
                         HWY_ATTR { return plus(gradient(x, a, b), c); };
  transform(count, output, added, input, dy, scale, addend);
}

inline constexpr Count panel_columns = 2 * lanes;
static_assert(panel_columns_max % panel_columns == 0);

template <int Rows, int Width = 2, bool Prefetches = false>
HWY_NOINLINE void multiply_panel(const PanelProduct& product, const float* left, const float* right,
                                 float* output, const std::byte* ahead) {
  const PanelProduct p = product;  // A copy that the stores cannot change.
  Vector sums[Width * Rows];
#pragma GCC unroll 24
  for (int i = 0; i < Width * Rows; ++i)
    sums[i] = p.accumulates ? get(output + i / Width * p.output_stride + i % Width * lanes) : all(0);
  for (Count rest = p.depth; rest > 0; --rest, left += p.left_column_stride, right += p.right_row_stride) {
    if constexpr (Prefetches) __builtin_prefetch(std::exchange(ahead, ahead + Width * sizeof(Vector)));
#pragma GCC unroll 24
    for (int i = 0; i < Width * Rows; ++i) {
      const Vector factor = hn::Set(tag, left[i / Width * p.left_row_stride]);
      sums[i] = hn::MulAdd(factor, get(right + i % Width * lanes), sums[i]);
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < Width * Rows; ++i) put(sums[i], output + i / Width * p.output_stride + i % Width * lanes);
}

void multiply_panels(const PanelProduct& product) {
  for (Count panel = 0; panel * panel_columns < product.columns; ++panel) {
    for (Count row = 0; row < product.rows;) {
      // Two rows are too few to keep the processor busy, so eight are four and four.
      const Count rest = product.rows - row;
      const Count rows = rest >= 6 && rest != 8 ? 6 : rest >= 4 ? 4 : std::min<Count>(rest, 2);
      const auto tile = rows == 6   ? multiply_panel<6>
                        : rows == 4 ? multiply_panel<4>
                        : rows == 2 ? multiply_panel<2>
                                    : multiply_panel<1>;
      tile(product, product.left + row * product.left_row_stride,
           product.right + panel * product.right_panel_stride,
           product.output + row * product.output_stride + panel * panel_columns, nullptr);
      row += rows;
    }
  }
}

void multiply_pages(const PanelProduct& product, const std::byte* ahead) {
  constexpr int width = page_tokens / lanes;
  constexpr std::array tiles{multiply_panel<1, width, true>, multiply_panel<2, width, true>,
                             multiply_panel<3, width, true>, multiply_panel<4, width, true>,
                             multiply_panel<5, width, true>, multiply_panel<6, width, true>};
  for (Count column = 0; column < product.columns; column += page_tokens) {
    const float* right = product.right + column / page_tokens * product.right_panel_stride;
    for (Count row = 0, rows = 0; row < product.rows; row += rows) {
      const Count rest = product.rows - row;
      rows = rest <= tile_rows ? rest : std::min(rest / 2, tile_rows);
      tiles[rows - 1](product, product.left + row * product.left_row_stride, right,
                      product.output + row * product.output_stride + column,
                      ahead + column * product.depth * sizeof(float));
    }
  }
}
