// The tiles of a matrix product. vectors.cpp includes this once for each instruction set.

// A tile's sums fill three quarters of the registers, of which AVX2 has 16, and AVX-512 and NEON have 32.
inline constexpr int tile_vectors = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 2 : 4;
inline constexpr Count tile_columns = tile_vectors * lanes;
static_assert(tile_columns_max % tile_columns == 0);

void deal(const float* from, Count count, float* to, Count panel_stride) {
  for (; count >= tile_columns; count -= tile_columns, from += tile_columns, to += panel_stride) {
#pragma GCC unroll 4
    for (int v = 0; v < tile_vectors; ++v) put(get(from + v * lanes), to + v * lanes);
  }
  if (count == 0) return;
#pragma GCC unroll 4
  for (int v = 0; v < tile_vectors; ++v) put(all(0), to + v * lanes);
  for (Count i = 0; i < count; ++i) to[i] = from[i];
}

/// A few rows at a time, since the panels' places for one row share a set in the cache.
void deal_rows(const float* from, Count stride, Count rows, Count columns, float* to) {
  constexpr Count group = 8;
  const Count whole = columns - columns % tile_columns;
  for (Count first = 0; first < rows; first += group) {
    const Count end = std::min(first + group, rows);
    const Count lead = end + group <= rows ? group * stride : 0;
    for (Count column = 0; column < whole; column += tile_columns) {
      for (Count row = first; row < end; ++row) {
        const float* source = from + row * stride + column;
#pragma GCC unroll 4
        for (int v = 0; v < tile_vectors; ++v) {
          if (v * lanes % 16 == 0) __builtin_prefetch(source + lead + v * lanes);
          put(get(source + v * lanes), to + column * rows + row * tile_columns + v * lanes);
        }
      }
    }
  }
  for (Count row = 0; whole < columns && row < rows; ++row)
    deal(from + row * stride + whole, columns - whole, to + whole * rows + row * tile_columns, 0);
}

HWY_INLINE Vector rectified(Vector x) { return hn::IfThenZeroElse(hn::Lt(x, all(0)), x); }

/// The rows of a product from `row` on.
HWY_INLINE PackedProduct strip_of(PackedProduct product, Count row) {
  product.rows -= row;
  product.left += row * product.left_stride;
  product.output += row * product.output_stride;
  if (product.start != nullptr) product.start += row * product.start_stride;
  if (product.finish.row_bias != nullptr) product.finish.row_bias += row;
  if (product.finish.addend != nullptr) product.finish.addend += row * product.output_stride;
  return product;
}

/// Finishes a tile that the output does not have all the columns of.
HWY_NOINLINE void store_last_tile(const PackedProduct& strip, Count rows, Count first, const float* sums) {
  const auto [bias, addend, rectifies] = strip.finish;
  for (Count row = 0; row < rows; ++row) {
    for (Count column = first; column < strip.columns; ++column) {
      float sum = sums[row * tile_columns + column - first];
      if (strip.start != nullptr) sum += strip.start[row * strip.start_stride + column];
      if (bias != nullptr) sum += bias[row];
      if (addend != nullptr) sum += addend[row * strip.output_stride + column];
      strip.output[row * strip.output_stride + column] = rectifies && sum < 0 ? 0 : sum;
    }
  }
}

#define TROUPE_EACH_SUM _Pragma("GCC unroll 24") for (int i = 0; i < Rows * Width; ++i)

template <int Rows, int Width>
HWY_INLINE void add_tile(const float* from, Count stride, Vector (&sums)[Rows * Width]) {
  TROUPE_EACH_SUM sums[i] = hn::Add(sums[i], get(from + i / Width * stride + i % Width * lanes));
}

template <int Rows, int Width>
HWY_INLINE void store_tile(const PackedProduct& strip, Count column, Vector (&sums)[Rows * Width]) {
  if (column + Width * lanes > strip.columns) {
    float spilled[Rows * tile_columns];
    TROUPE_EACH_SUM put(sums[i], spilled + i / Width * tile_columns + i % Width * lanes);
    return store_last_tile(strip, Rows, column, spilled);
  }
  const auto [bias, addend, rectifies] = strip.finish;
  float* const output = strip.output + column;
  const Count stride = strip.output_stride;
  if (strip.start != nullptr) add_tile<Rows, Width>(strip.start + column, strip.start_stride, sums);
  if (bias != nullptr) {
    TROUPE_EACH_SUM sums[i] = hn::Add(sums[i], hn::Set(tag, bias[i / Width]));
  }
  if (addend != nullptr) add_tile<Rows, Width>(addend + column, stride, sums);
  if (rectifies) {
    TROUPE_EACH_SUM sums[i] = rectified(sums[i]);
  }
  TROUPE_EACH_SUM put(sums[i], output + i / Width * stride + i % Width * lanes);
}

template <int Rows, int Width>
HWY_INLINE void add_outer_product(const float* left, Count left_stride, const float* right,
                                  Vector (&sums)[Rows * Width]) {
  TROUPE_EACH_SUM {
    const Vector factor = hn::Set(tag, left[i / Width * left_stride]);
    sums[i] = hn::MulAdd(factor, get(right + i % Width * lanes), sums[i]);
  }
}

template <int Rows, int Width>
HWY_INLINE void prefetch_tile(const float* tile, Count stride) {
  constexpr int lines = Rows * divide_up<Count>(Width * lanes, 16);
#pragma GCC unroll 24
  for (int i = 0; i < lines; ++i)
    __builtin_prefetch(tile + i % Rows * stride + Width * lanes - 1 - i / Rows * 16);
}

/// The next rows of the left operand, and what the caller will need next. The processor finds the panels by
/// itself.
struct Prefetches {
  Lookahead left;
  Lookahead& ahead;
  Count interval;        ///< A tile prefetches once in this much depth.
  Count left_pace = 0;   ///< In lines each time.
  Count ahead_pace = 0;  ///< Likewise.
};

/// How often a tile can prefetch in a strip.
Count chances_in_strip(const PackedProduct& product, Count interval) {
  return divide_up(product.columns, tile_columns) * divide_up(product.depth, interval);
}

/// Main memory is fastest when it is asked evenly, but where a core runs two threads, each instruction takes
/// from the multiply-adds. So the interval is long if there is little to fetch.
Prefetches prefetches_for(const PackedProduct& product, Lookahead& ahead) {
  constexpr Count short_interval = 32;
  const auto pace = [&](const Lookahead& lookahead, Count interval) {
    return divide_up(lookahead.lines(),
                     divide_up(product.rows, tile_rows) * chances_in_strip(product, interval));
  };
  const Count interval = pace(ahead, short_interval) > 1 ? short_interval : 2 * short_interval;
  const Lookahead left = product.next_left.value_or(Lookahead{});
  return {left, ahead, interval, pace(left, interval), std::min(pace(ahead, interval), 2 * tile_columns)};
}

/// The tiles of `Rows` rows, each `Width` vectors wide, that start among the columns from `first` to `end`.
template <int Rows, int Width>
HWY_NOINLINE void multiply_strip(const PackedProduct& strip, Count first, Count end, Prefetches& prefetches) {
  const Count depth = strip.depth;
  const Count stride = strip.left_stride;
  const Count interval = prefetches.interval;
  const float* right = strip.panels + first * depth;
  for (Count column = first; column < end; column += tile_columns) {
    prefetch_tile<Rows, Width>(strip.output + column, strip.output_stride);
    if (strip.finish.addend != nullptr)
      prefetch_tile<Rows, Width>(strip.finish.addend + column, strip.output_stride);
    Vector sums[Rows * Width];
    TROUPE_EACH_SUM sums[i] = hn::Zero(tag);
    const float* left = strip.left;
    for (Count rest = depth; rest > 0; rest -= interval) {
      prefetches.left.prefetch_lines(prefetches.left_pace);
      prefetches.ahead.prefetch_lines(prefetches.ahead_pace);
      // With a count that it knows, GCC interleaves the steps, and spills a sum.
#pragma GCC unroll 16 / tile_vectors
      for (const float* stop = left + std::min(rest, interval); left != stop; right += tile_columns)
        add_outer_product<Rows, Width>(left++, stride, right, sums);
    }
    store_tile<Rows, Width>(strip, column, sums);
  }
}

#undef TROUPE_EACH_SUM

template <int Width>
inline constexpr std::array strip_multipliers{multiply_strip<1, Width>, multiply_strip<2, Width>,
                                              multiply_strip<3, Width>, multiply_strip<4, Width>,
                                              multiply_strip<5, Width>, multiply_strip<6, Width>};

/// Rows that lie a multiple of 4 KiB apart share their sets in the first cache, and a copy of them does not.
HWY_INLINE void spread_over_cache(PackedProduct& strip, Count rows, float* copy) {
  if (strip.left_stride % 1024 != 0 || strip.depth > block_depth_max) return;
  for (Count row = 0; row < rows; ++row)
    copy_run(strip.left + row * strip.left_stride, 1, strip.depth, copy + row * block_depth_max);
  strip.left = copy;
  strip.left_stride = block_depth_max;
}

void multiply(const PackedProduct& product, Lookahead& ahead) {
  const Count rest = product.columns % tile_columns;
  const Count wide = product.columns - (rest <= tile_columns / 2 ? rest : 0);
  Prefetches prefetches = prefetches_for(product, ahead);
  const Count strip_chances = chances_in_strip(product, prefetches.interval);
  alignas(64) float copy[tile_rows * block_depth_max];
  for (Count row = 0, rows = 0; row < product.rows; row += rows) {
    PackedProduct strip = strip_of(product, row);
    // Fewer than four rows cannot keep the processor busy, so the last two strips are even.
    rows = strip.rows <= tile_rows ? strip.rows : std::min(strip.rows / 2, tile_rows);
    if (!product.next_left) {
      prefetches.left = Lookahead::of_rows(strip.left + rows * strip.left_stride, strip.left_stride,
                                           std::min(strip.rows - rows, tile_rows), strip.depth);
      prefetches.left_pace = divide_up(prefetches.left.lines(), strip_chances);
    }
    spread_over_cache(strip, rows, copy);
    if (wide > 0) strip_multipliers<tile_vectors>[rows - 1](strip, 0, wide, prefetches);
    if (wide < product.columns)
      strip_multipliers<tile_vectors / 2>[rows - 1](strip, wide, product.columns, prefetches);
  }
}

/// Adds `Depth` rows of the right operand to each row of sums.
template <int Depth>
HWY_INLINE void add_rows(const PackedProduct& product, const float* right, Count right_stride, Count first,
                         float* sums) {
  const Count columns = product.columns;
  const float* rows = right + first * right_stride;
  for (Count row = 0; row < product.rows; ++row, sums += columns) {
    Vector factors[Depth];
#pragma GCC unroll 8
    for (int k = 0; k < Depth; ++k)
      factors[k] = hn::Set(tag, product.left[row * product.left_stride + first + k]);
    for (Count column = 0; column < columns; column += lanes) {
      Vector sum = get(sums + column);
#pragma GCC unroll 8
      for (int k = 0; k < Depth; ++k) {
        sum = hn::MulAdd(factors[k], get(rows + k * right_stride + column), sum);
      }
      put(sum, sums + column);
    }
  }
}

void multiply_by_rows(const PackedProduct& product, Count part, const float* right, Count right_stride,
                      float* sums) {
  const float* start = product.start;
  Count start_stride = product.start_stride;
  for (Count done = 0; done < product.depth; start = product.output, start_stride = product.output_stride) {
    std::fill_n(sums, product.rows * product.columns, 0.0F);
    const Count end = std::min(done + part, product.depth);
    for (; done + 8 <= end; done += 8) add_rows<8>(product, right, right_stride, done, sums);
    for (; done < end; ++done) add_rows<1>(product, right, right_stride, done, sums);
    for (Count row = 0; row < product.rows; ++row) {
      for (Count column = 0; column < product.columns; column += lanes) {
        Vector sum = get(sums + row * product.columns + column);
        if (start != nullptr) sum = hn::Add(sum, get(start + row * start_stride + column));
        put(sum, product.output + row * product.output_stride + column);
      }
    }
  }
}

/// Each sum waits for its last multiply-add, which leaves time for `thin_rows_max` rows however many there
/// are.
HWY_INLINE void sum_columns(const PackedProduct& product, Count first, Count end, const float* right,
                            Count right_stride, float* to) {
  const float* lefts[thin_rows_max];
  Vector sums[thin_rows_max];
#pragma GCC unroll 4
  for (Count row = 0; row < thin_rows_max; ++row) {
    lefts[row] = product.left + std::min(row, product.rows - 1) * product.left_stride;
    sums[row] = all(0);
  }
  for (; first < end; first += 4) {
    const std::array four = get_transposed(right + first, right_stride);
#pragma GCC unroll 16
    for (int i = 0; i < 4 * thin_rows_max; ++i)
      sums[i / 4] = hn::MulAdd(hn::Set(tag, lefts[i / 4][first + i % 4]), four[i % 4], sums[i / 4]);
  }
#pragma GCC unroll 4
  for (Count row = 0; row < thin_rows_max; ++row) put(sums[row], to + row * lanes);
}

/// Each lane takes a share of neighbouring columns, so that it reads one long run of memory.
void multiply_by_columns(const PackedProduct& product, Count part, const float* right, Count right_stride) {
  const Count share = product.columns / lanes;
  for (Count column = 0; column < share; ++column, right += right_stride) {
    const float* start = product.start;
    Count start_stride = product.start_stride;
    for (Count done = 0; done < product.depth;
         done += part, start = product.output, start_stride = product.output_stride) {
      float sums[thin_rows_max * lanes];
      sum_columns(product, done, std::min(done + part, product.depth), right, share * right_stride, sums);
      for (Count i = 0; i < product.rows * lanes; ++i) {
        const Count row = i / lanes;
        const Count place = i % lanes * share + column;
        product.output[row * product.output_stride + place] =
            start != nullptr ? sums[i] + start[row * start_stride + place] : sums[i];
      }
    }
  }
}
