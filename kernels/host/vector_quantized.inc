// Products on packed weights. vectors.cpp includes this once for each instruction set.
//
// Each lane takes a column. The codes are transposed in registers, four bytes at a time, so they need no
// repacking, a sum never crosses lanes, and a row's sums are the same among any other rows.

using Whole = hn::Vec<Integers>;

inline constexpr Count group_size = QuantizedMatMul::group;

/// A group of `lanes` columns, as unsigned codes.
template <int Packing>
struct GroupCodes {
  static constexpr int word_count = 8 / Packing;

  Whole words[word_count];

  HWY_INLINE GroupCodes(const WeightStrip& strip, Count column, Count group) {
    // The columns of a panel are read side by side, which the processor's own prefetcher does not follow.
    constexpr Count lead = 4096;
    constexpr Count bytes = word_count * sizeof(Whole);
    const std::byte* panel = strip.codes + column * strip.code_stride;
    const std::byte* ahead = panel + std::max(lead, 2 * lanes * strip.code_stride) + group * bytes;
    for (Count line = 0; line < bytes; line += Lookahead::line_bytes) __builtin_prefetch(ahead + line);
    __builtin_prefetch(strip.next_scales + (column * strip.groups + group * lanes) * sizeof(float));
#pragma GCC unroll 2
    for (int first = 0; first < word_count; first += 4) {
      const std::array four = get_transposed(reinterpret_cast<const float*>(panel) + group * word_count + first,
                                             strip.code_stride / Count{sizeof(float)});
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) words[first + i] = hn::BitCast(Integers{}, four[i]);
    }
    if (HWY_UNLIKELY(strip.is_signed)) {
      const Whole signs = hn::Set(Integers{}, static_cast<std::int32_t>(Packing == 2 ? 0x88888888 : 0x80808080));
#pragma GCC unroll 8
      for (Whole& word : words) word = hn::Xor(word, signs);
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

// dot_group sums, in each lane, the products of the 32 bytes that it has in `weights`, each below 16, with
// the 32 `codes`. `Fused` uses the instruction that does four of them at once: VNNI's, or Arm's dot product.
// Highway has none of this yet, and no target for each processor that does.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2

template <bool Fused>
HWY_INLINE Whole dot_group(const Whole* weights, const std::int8_t* codes) {
  Whole sums = hn::Zero(Integers{});
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) {
    const auto factor = repeat_word(codes, i).raw;
#if HWY_TARGET == HWY_AVX2
    if constexpr (Fused) asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums.raw) : "x"(weights[i].raw), "x"(factor));
    // Sixteen products of at most 15 * 127 fit in 16 bits. The empty statement stops GCC from regrouping
    // the sums, for which it has too few registers.
    if constexpr (!Fused) sums.raw = _mm256_add_epi16(sums.raw, _mm256_maddubs_epi16(weights[i].raw, factor));
    if (i > 0) asm("" : "+x"(sums.raw));
  }
  return Fused ? sums : Whole{_mm256_madd_epi16(sums.raw, _mm256_set1_epi16(1))};
#else
    if constexpr (Fused) asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(weights[i].raw), "v"(factor));
    if constexpr (!Fused) sums.raw = _mm512_add_epi16(sums.raw, _mm512_maddubs_epi16(weights[i].raw, factor));
  }
  return Fused ? sums : Whole{_mm512_madd_epi16(sums.raw, _mm512_set1_epi16(1))};
#endif
}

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
HWY_INLINE Whole dot_group(const Whole* weights, const std::int8_t* codes) {
  int32x4_t sums = vdupq_n_s32(0);
  int16x8_t low = vdupq_n_s16(0);
  int16x8_t high = low;
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) {
    const int8x16_t weight = vreinterpretq_s8_s32(weights[i].raw);
    const int8x16_t factor = vreinterpretq_s8_s32(repeat_word(codes, i).raw);
    if constexpr (Fused) {
      asm(".arch armv8.2-a+crypto+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(weight), "w"(factor));
    } else {
      low = vmlal_s8(low, vget_low_s8(weight), vget_low_s8(factor));
      high = vmlal_high_s8(high, weight, factor);
    }
  }
  return Whole{Fused ? sums : vpaddlq_s16(vpaddq_s16(low, high))};
}

bool has_fused_dots() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }

#else

template <bool Fused>
HWY_INLINE Whole dot_group(const Whole* weights, const std::int8_t* codes) {
  Whole sums = hn::Zero(Integers{});
  for (int i = 0; i < group_size; ++i) {
    const Whole weight = hn::And(hn::ShiftRightSame(weights[i / 4], i % 4 * 8), hn::Set(Integers{}, 0xf));
    sums = hn::Add(sums, hn::Mul(weight, hn::Set(Integers{}, codes[i])));
  }
  return sums;
}

bool has_fused_dots() { return false; }

#endif

/// What turns the strip's codes into unsigned ones.
HWY_INLINE Vector sign_offset(const WeightStrip& strip) {
  return all(!strip.is_signed ? 0 : strip.packing == 2 ? 8 : 128);
}

/// A lone row keeps its sum in a register, and several keep the codes there.
template <int Packing, bool Fused, bool IsLone>
HWY_NOINLINE void multiply_rounded_strip(const WeightStrip& given, const RoundedGroup* left) {
  const WeightStrip strip = given;  // A copy that the stores cannot change.
  const Vector offset = sign_offset(strip);
  for (Count column = 0; column < WeightStrip::columns; column += lanes) {
    BlockSettings settings{strip, column};
    const RoundedGroup* row = left;
    Vector lone = get(strip.sums + column);
    for (Count group = 0; group < strip.groups; ++group, settings.next_group()) {
      const GroupCodes<Packing> codes{strip, column, group};
      constexpr int word_count = GroupCodes<Packing>::word_count;
      Whole halves[2 * word_count];
#pragma GCC unroll 8
      for (int i = 0; i < word_count; ++i) {
        halves[i] = codes.low_halves(i);
        halves[word_count + i] = codes.high_halves(i);
      }
      const Vector scale = settings.scale();
      const Vector zero_point = hn::Add(settings.zero_point(), offset);
      const auto add_row = [&](Vector sum) HWY_ATTR {
        Whole dots = dot_group<Fused>(halves, row->codes);
        if constexpr (Packing == 1) dots = hn::Add(dots, hn::ShiftLeft<4>(dot_group<Fused>(halves + 8, row->codes)));
        const Vector steps = hn::NegMulAdd(zero_point, hn::Set(tag, row->sum), hn::ConvertTo(tag, dots));
        return hn::MulAdd(steps, hn::Mul(scale, hn::Set(tag, row++->scale)), sum);
      };
      if constexpr (IsLone) {
        lone = add_row(lone);
      } else {
        const float* end = strip.sums + strip.rows * WeightStrip::columns;
        for (float* sums = strip.sums + column; sums < end; sums += WeightStrip::columns) put(add_row(get(sums)), sums);
      }
    }
    if constexpr (IsLone) put(lone, strip.sums + column);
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
      shifts[i] = hn::Mul(hn::Add(settings.zero_point(i * lanes), sign_offset(strip)), settings.scale(i * lanes));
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
    const Vector shift = hn::Mul(hn::Add(settings.zero_point(), sign_offset(strip)), scale);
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
