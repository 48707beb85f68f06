// The transforms of Winograd's F(2x2, 3x3); see winograd.cpp. vectors.cpp includes this once for each
// instruction set. Each is one formula along the rows, and the same along the columns.

// NOLINTNEXTLINE(bugprone-macro-parentheses): `i` is declared.
#define TROUPE_EACH(i, count) _Pragma("GCC unroll 4") for (int i = 0; i < (count); ++i)

using Four = std::array<Vector, 4>;

HWY_INLINE Four spread_taps(Vector a, Vector b, Vector c) {
  const Vector ends = hn::Mul(hn::Add(a, c), all(0.5));
  return {a, hn::MulAdd(b, all(0.5), ends), hn::NegMulAdd(b, all(0.5), ends), c};
}

HWY_INLINE Four spread_pixels(Vector a, Vector b, Vector c, Vector d) {
  return {hn::Sub(a, c), hn::Add(b, c), hn::Sub(c, b), hn::Sub(b, d)};
}

HWY_INLINE std::array<Vector, 2> gather_sums(Vector a, Vector b, Vector c, Vector d) {
  return {hn::Add(hn::Add(a, b), c), hn::Sub(hn::Sub(b, c), d)};
}

void spread_filters(const float* filters, Count count, float* to, Count term_stride) {
  for (Count i = 0; i < count; i += lanes, filters += 9 * lanes) {
    const Four first = get_transposed(filters, 9);
    const Four second = get_transposed(filters + 4, 9);
    const Vector last = get_transposed(filters + 5, 9)[3];
    const Four columns[] = {spread_taps(first[0], first[3], second[2]),
                            spread_taps(first[1], second[0], second[3]),
                            spread_taps(first[2], second[1], last)};
    TROUPE_EACH(y, 4) {
      const Four terms = spread_taps(columns[0][y], columns[1][y], columns[2][y]);
      TROUPE_EACH(x, 4) put(terms[x], to + (4 * y + x) * term_stride + i);
    }
  }
}

void spread_patches(const float* image, Count row_stride, Count count, float* to, Count term_stride) {
  for (Count i = 0; i < count; i += lanes, image += 2 * lanes) {
    Four rows[4];
    TROUPE_EACH(y, 4) {
      const float* row = image + y * row_stride;
      rows[y] = spread_pixels(get_even(row), get_odd(row), get_even(row + 2), get_odd(row + 2));
    }
    TROUPE_EACH(x, 4) {
      const Four terms = spread_pixels(rows[0][x], rows[1][x], rows[2][x], rows[3][x]);
      TROUPE_EACH(y, 4) put(terms[y], to + (4 * y + x) * term_stride + i);
    }
  }
}

void gather_patches(const float* from, Count term_stride, Count count, float bias, float* result,
                    Count row_stride) {
  // Backwards, so that what the upper row spills into the lower one is written over.
  for (Count i = (count - 1) / lanes * lanes; i >= 0; i -= lanes) {
    std::array<Vector, 2> columns[4];
    TROUPE_EACH(x, 4) {
      const float* terms = from + x * term_stride + i;
      columns[x] = gather_sums(get(terms), get(terms + 4 * term_stride), get(terms + 8 * term_stride),
                               get(terms + 12 * term_stride));
    }
    TROUPE_EACH(y, 2) {
      const auto [even, odd] = gather_sums(columns[0][y], columns[1][y], columns[2][y], columns[3][y]);
      hn::StoreInterleaved2(hn::Add(even, hn::Set(tag, bias)), hn::Add(odd, hn::Set(tag, bias)), tag,
                            result + y * row_stride + 2 * i);
    }
  }
}

#undef TROUPE_EACH
