// Products on packed weights. vectors.cpp includes this once for each instruction set.
//
// Each lane takes a column. The codes are transposed in registers, four bytes at a time, so they need no
// repacking, a sum never crosses lanes, and a row's sums are the same among any other rows.

using Whole = hn::Vec<Integers>;

inline constexpr Count group_size = QuantizedMatMul::group;

/// A group of `lanes` columns.
template <int Packing>
struct GroupCodes {
  static constexpr int word_count = 8 / Packing;

  Whole words[word_count];

  HWY_INLINE GroupCodes(const WeightStrip& strip, Count column, Count group) {
    // The columns of a panel are read side by side, which the processor's own prefetcher does not follow.
    constexpr Count bytes = word_count * sizeof(Whole);
    const std::byte* panel = strip.codes + column * strip.code_stride;
    const std::byte* ahead = panel + std::max(WeightStrip::lead_bytes, 2 * lanes * strip.code_stride) + group * bytes;
    for (Count line = 0; line < bytes; line += Lookahead::line_bytes) __builtin_prefetch(ahead + line);
    __builtin_prefetch(strip.next_scales + (column * strip.groups + group * lanes) * sizeof(float));
#pragma GCC unroll 2
    for (int first = 0; first < word_count; first += 4) {
      const std::array four = get_transposed(reinterpret_cast<const float*>(panel) + group * word_count + first,
                                             strip.code_stride / Count{sizeof(float)});
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) words[first + i] = hn::BitCast(Integers{}, four[i]);
    }
  }

  HWY_INLINE Whole low_halves(int word) const { return hn::And(words[word], hn::Set(Integers{}, 0x0f0f0f0f)); }

  HWY_INLINE Whole high_halves(int word) const {
    return hn::And(hn::ShiftRight<4>(words[word]), hn::Set(Integers{}, 0x0f0f0f0f));
  }
};

/// The scales and the zero points of a panel, block after block.
class BlockSettings {
 public:
  HWY_INLINE BlockSettings(const WeightStrip& strip, Count column, Count group = 0)
      : strip_(strip),
        scales_(strip.scales + group / strip.groups_in_block * WeightStrip::columns + column),
        zero_points_(strip.zero_points + group / strip.groups_in_block * strip.zero_stride + column),
        left_(strip.groups_in_block - group % strip.groups_in_block) {}

  HWY_INLINE Vector scale(Count offset = 0) const { return get(scales_ + offset); }
  HWY_INLINE Vector zero_point(Count offset = 0) const { return get(zero_points_ + offset); }

  HWY_INLINE void next_group() {
    if (--left_ > 0) return;
    left_ = strip_.groups_in_block;
    scales_ += WeightStrip::columns;
    zero_points_ += strip_.zero_stride;
  }

 private:
  const WeightStrip& strip_;
  const float* scales_;
  const float* zero_points_;
  Count left_;
};

// ---- With the left operand rounded to int8

void round_row(const QuantizedMatMul& product, const float* row, Count depth, RoundedGroup* to, Count stride) {
  const hn::Rebind<std::int8_t, Tag> bytes;
  for (Count first = 0; first < depth; first += product.block) {
    const Count end = std::min(first + product.block, depth);
    Vector largest = all(0);
    Vector spoilt = all(0);  // A NaN or an infinity, which no integer can hold, makes the scale a NaN.
    for (Count i = first; i < end; i += lanes) {
      largest = hn::Max(largest, hn::Abs(get(row + i)));
      spoilt = hn::MulAdd(get(row + i), all(0), spoilt);
    }
    const float peak = hn::GetLane(hn::MaxOfLanes(tag, largest));
    const float scale = peak / 127 + hn::GetLane(hn::SumOfLanes(tag, spoilt));
    const Vector factor = hn::Set(tag, peak > 0x1p-120F ? 127 / peak : 0);
    for (const float* group = row + first; group < row + end; group += group_size, to += stride) {
      Vector sum = all(0);
      for (Count i = 0; i < group_size; i += lanes) {
        const Vector x = product.packing == 1   ? get(group + i)
                         : i < group_size / 2 ? get_even(group + 2 * i)
                                              : get_odd(group + 2 * i - group_size);
        const Vector rounded = hn::Round(hn::Mul(x, factor));
        sum = hn::Add(sum, rounded);
        hn::StoreU(hn::DemoteTo(bytes, hn::ConvertTo(Integers{}, rounded)), bytes, to->codes + i);
      }
      to->scale = scale;
      to->sum = hn::GetLane(hn::SumOfLanes(tag, sum));
    }
  }
}

HWY_INLINE Whole repeat_word(const std::int8_t* codes, int word) {
  std::int32_t bits = 0;
  std::memcpy(&bits, codes + sizeof bits * word, sizeof bits);
  return hn::Set(Integers{}, bits);
}

// Dots sums, in each lane, the products of the four bytes that it has of two vectors: weights below 16, and
// signed factors. It takes up to eight such pairs. `Fused` uses the instruction for that, VNNI's or Arm's dot
// product, which Highway lacks. Without it the sums wait in 16 bits, where sixteen of 15 * 127 just fit.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2

template <bool Fused>
struct Dots {
  Whole sums;

  HWY_INLINE Dots() : sums(hn::Zero(Integers{})) {}

#if HWY_TARGET == HWY_AVX2
  HWY_INLINE void add(Whole weights, Whole factors) {
    if constexpr (Fused) {
      asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums.raw) : "x"(weights.raw), "x"(factors.raw));
    } else {
      sums.raw = _mm256_add_epi16(sums.raw, _mm256_maddubs_epi16(weights.raw, factors.raw));
      asm("" : "+x"(sums.raw));  // Or GCC regroups the sums, for which it has too few registers.
    }
  }

  HWY_INLINE Whole total() const { return Fused ? sums : Whole{_mm256_madd_epi16(sums.raw, _mm256_set1_epi16(1))}; }
#else
  HWY_INLINE void add(Whole weights, Whole factors) {
    if constexpr (Fused) {
      asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(weights.raw), "v"(factors.raw));
    } else {
      sums.raw = _mm512_add_epi16(sums.raw, _mm512_maddubs_epi16(weights.raw, factors.raw));
    }
  }

  HWY_INLINE Whole total() const { return Fused ? sums : Whole{_mm512_madd_epi16(sums.raw, _mm512_set1_epi16(1))}; }
#endif
};

bool has_fused_dots() {
#if HWY_TARGET == HWY_AVX2
  unsigned features = 0;
  unsigned unused = 0;
  return __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) != 0 && (features & bit_AVXVNNI) != 0;
#else
  return __builtin_cpu_supports("avx512vnni");
#endif
}

#elif HWY_ARCH_ARM_A64 && HWY_TARGET == HWY_NEON

template <bool Fused>
struct Dots {
  int32x4_t sums{};
  int16x8_t low{};
  int16x8_t high{};

  HWY_INLINE void add(Whole weights, Whole factors) {
    const int8x16_t left = vreinterpretq_s8_s32(weights.raw);
    const int8x16_t right = vreinterpretq_s8_s32(factors.raw);
    if constexpr (Fused) {
      asm(".arch armv8.2-a+crypto+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(left), "w"(right));
    } else {
      low = vmlal_s8(low, vget_low_s8(left), vget_low_s8(right));
      high = vmlal_high_s8(high, left, right);
    }
  }

  HWY_INLINE Whole total() const { return Whole{Fused ? sums : vpaddlq_s16(vpaddq_s16(low, high))}; }
};

bool has_fused_dots() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }

#else

template <bool Fused>
struct Dots {
  Whole sums;

  HWY_INLINE Dots() : sums(hn::Zero(Integers{})) {}

  HWY_INLINE void add(Whole weights, Whole factors) {
    for (int shift = 0; shift < 32; shift += 8) {
      const auto byte_of = [&](Whole x) HWY_ATTR { return hn::ShiftRight<24>(hn::ShiftLeftSame(x, shift)); };
      sums = hn::Add(sums, hn::Mul(byte_of(weights), byte_of(factors)));
    }
  }

  HWY_INLINE Whole total() const { return sums; }
};

bool has_fused_dots() { return false; }

#endif

/// A group of a panel, ready for the rows to go past it. A code of 8 bits is taken as two of 4.
template <int Packing, bool Fused>
class RoundedGroupProduct {
 public:
  HWY_INLINE RoundedGroupProduct(const GroupCodes<Packing>& codes, const BlockSettings& settings)
      : scale_(settings.scale()), zero_point_(settings.zero_point()) {
#pragma GCC unroll 8
    for (int i = 0; i < word_count; ++i) {
      halves_[i] = codes.low_halves(i);
      halves_[word_count + i] = codes.high_halves(i);
    }
  }

  /// The rows go side by side, since each sum waits for its last.
  template <int Rows>
  HWY_INLINE void add_rows(const RoundedGroup* rows, Vector (&sums)[Rows]) const {
    Dots<Fused> dots[2 / Packing][Rows];
#pragma GCC unroll 64
    for (int i = 0; i < 2 * word_count * Rows; ++i)
      dots[i / Rows / 8][i % Rows].add(halves_[i / Rows], repeat_word(rows[i % Rows].codes, i / Rows % 8));
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) {
      Whole total = dots[0][row].total();
      if constexpr (Packing == 1) total = hn::Add(total, hn::ShiftLeft<4>(dots[1][row].total()));
      const Vector steps = hn::NegMulAdd(zero_point_, hn::Set(tag, rows[row].sum), hn::ConvertTo(tag, total));
      sums[row] = hn::MulAdd(steps, hn::Mul(scale_, hn::Set(tag, rows[row].scale)), sums[row]);
    }
  }

  template <int Rows>
  HWY_INLINE void add_rows(const RoundedGroup* rows, float* stored) const {
    Vector sums[Rows];
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) sums[row] = get(stored + row * WeightStrip::columns);
    add_rows(rows, sums);
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) put(sums[row], stored + row * WeightStrip::columns);
  }

 private:
  static constexpr int word_count = GroupCodes<Packing>::word_count;

  Whole halves_[2 * word_count];
  Vector scale_;
  Vector zero_point_;
};

/// A lone row keeps its sum in a register, and several keep the codes there.
template <int Packing, bool Fused, bool IsLone>
HWY_NOINLINE void multiply_rounded_strip(const WeightStrip& given, const RoundedGroup* left) {
  constexpr int tile = 2 * Packing;
  const WeightStrip strip = given;  // A copy that the stores cannot change.
  for (Count column = 0; column < WeightStrip::columns; column += lanes) {
    BlockSettings settings{strip, column};
    Vector lone[1]{get(strip.sums + column)};
    for (Count group = 0; group < strip.groups; ++group, settings.next_group()) {
      const RoundedGroupProduct<Packing, Fused> product{{strip, column, group}, settings};
      if constexpr (IsLone) {
        product.add_rows(left + group, lone);
      } else {
        const RoundedGroup* rows = left + group * strip.rows;
        float* sums = strip.sums + column;
        Count row = 0;
        for (; row + tile <= strip.rows; row += tile) product.template add_rows<tile>(rows + row, sums + row * WeightStrip::columns);
        for (; row < strip.rows; ++row) product.template add_rows<1>(rows + row, sums + row * WeightStrip::columns);
      }
    }
    if constexpr (IsLone) put(lone[0], strip.sums + column);
  }
}

template <int Packing>
inline constexpr std::array rounded_multipliers{
    multiply_rounded_strip<Packing, false, false>, multiply_rounded_strip<Packing, false, true>,
    multiply_rounded_strip<Packing, true, false>, multiply_rounded_strip<Packing, true, true>};

void multiply_rounded(const WeightStrip& strip, const RoundedGroup* left) {
  static const bool is_fused = has_fused_dots();
  const auto& multipliers = strip.packing == 2 ? rounded_multipliers<2> : rounded_multipliers<1>;
  multipliers[(is_fused ? 2 : 0) + (strip.rows == 1 ? 1 : 0)](strip, left);
}

// ---- With the left operand as it is

/// Takes the next code off a word, as a weight. `shift` is the zero point times the scale.
template <int Packing>
HWY_INLINE Vector take_weight(Whole& word, Vector scale, Vector shift) {
  const Whole code = hn::And(word, hn::Set(Integers{}, (1 << 8 / Packing) - 1));
  word = hn::ShiftRight<8 / Packing>(word);
  return hn::MulSub(hn::ConvertTo(tag, code), scale, shift);
}

/// The sums of one row over the groups from `first` to `end`, in the order of `multiply`. Each waits for its
/// last multiply-add, so several panels go side by side.
template <int Packing>
HWY_NOINLINE void multiply_lone_row(const WeightStrip& strip, const float* left, Count column, Count first,
                                    Count end) {
  BlockSettings settings{strip, column, first};
  Vector sums[4]{all(0), all(0), all(0), all(0)};
  for (Count group = first; group < end; ++group, settings.next_group()) {
    const GroupCodes<Packing> codes[4]{{strip, column, group},
                                       {strip, column + lanes, group},
                                       {strip, column + 2 * lanes, group},
                                       {strip, column + 3 * lanes, group}};
    Vector shifts[4];
    for (int i = 0; i < 4; ++i)
      shifts[i] = hn::Mul(settings.zero_point(i * lanes), settings.scale(i * lanes));
    for (int word = 0; word < GroupCodes<Packing>::word_count; ++word) {
      Whole words[4]{codes[0].words[word], codes[1].words[word], codes[2].words[word], codes[3].words[word]};
      for (int place = 0; place < 4 * Packing; ++place) {
        const Vector factor = hn::Set(tag, left[group * group_size + word * 4 * Packing + place]);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i)
          sums[i] = hn::MulAdd(factor, take_weight<Packing>(words[i], settings.scale(i * lanes), shifts[i]), sums[i]);
      }
    }
  }
  for (int i = 0; i < 4; ++i) put(hn::Add(sums[i], get(strip.sums + column + i * lanes)), strip.sums + column + i * lanes);
}

/// The weights of `lanes` columns, into a panel for `multiply`.
template <int Packing>
HWY_NOINLINE void fill_panel(const WeightStrip& strip, Count column, Count first, Count end, float* to) {
  BlockSettings settings{strip, column, first};
  for (Count group = first; group < end; ++group, settings.next_group()) {
    GroupCodes<Packing> codes{strip, column, group};
    const Vector scale = settings.scale();
    const Vector shift = hn::Mul(settings.zero_point(), scale);
    for (Whole word : codes.words) {
#pragma GCC unroll 8
      for (int place = 0; place < 4 * Packing; ++place, to += tile_columns)
        put(take_weight<Packing>(word, scale, shift), to);
    }
  }
}

void multiply_unrounded(const WeightStrip& strip, const float* left, Count left_stride, float* panel) {
  constexpr Count part = block_depth_max / group_size;
  const Count width = strip.rows == 1 ? 4 * lanes : tile_columns;
  for (Count column = 0; column < WeightStrip::columns; column += width) {
    for (Count first = 0; first < strip.groups; first += part) {
      const Count end = std::min(first + part, strip.groups);
      if (strip.rows == 1) {
        (strip.packing == 2 ? multiply_lone_row<2> : multiply_lone_row<1>)(strip, left, column, first, end);
        continue;
      }
      for (Count lane = 0; lane < tile_columns; lane += lanes)
        (strip.packing == 2 ? fill_panel<2> : fill_panel<1>)(strip, column + lane, first, end, panel + lane);
      Lookahead nothing;
      multiply({.rows = strip.rows,
                .columns = tile_columns,
                .depth = (end - first) * group_size,
                .left = left + first * group_size,
                .left_stride = left_stride,
                .panels = panel,
                .start = strip.sums + column,
                .start_stride = WeightStrip::columns,
                .output = strip.sums + column,
                .output_stride = WeightStrip::columns},
               nothing);
    }
  }
}

void widen_codes(const std::byte* bytes, Count count, int packing, bool is_signed, float* to) {
  const auto* codes = reinterpret_cast<const std::uint8_t*>(bytes);
  if (packing == 1) {
    return widen(is_signed ? ElementType::int8 : ElementType::uint8, const_cast<std::byte*>(bytes), 1, count, to);
  }
#pragma omp simd
  for (Count i = 0; i < count; ++i) {
    to[2 * i] = static_cast<float>(portable::code_in(codes[i], 0, 4, is_signed));
    to[2 * i + 1] = static_cast<float>(portable::code_in(codes[i], 1, 4, is_signed));
  }
}
