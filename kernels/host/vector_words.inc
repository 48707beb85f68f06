// Products of words. vectors.cpp includes this once for each instruction set.

template <class Stored, class Member>
HWY_INLINE void fill_words(const WordSource& source, Count count, Member* to) {
  constexpr Count size = sizeof(Word) / sizeof(Member);
  constexpr bool are_codes = sizeof(Stored) == 1;
  const Stored flip = are_codes && source.element == ElementType::int8 ? 0x80 : 0;
  const Member offset = are_codes && source.makes_signed ? 128 : 0;
  const auto member_of = [=](Stored stored) HWY_ATTR { return static_cast<Member>(static_cast<Stored>(stored ^ flip) - offset); };
  const auto* from = reinterpret_cast<const Stored*>(source.data);
  const Count stride = source.member_stride;
  if (source.members == size && stride == 1 && source.word_stride == size) {  // NOLINT(bugprone-branch-clone): it cannot read OpenMP.
#pragma omp simd
    for (Count i = 0; i < count * size; ++i) to[i] = member_of(from[i]);
  } else if (source.members == size && source.word_stride == 1) {
#pragma omp simd
    for (Count i = 0; i < count; ++i) {
      to[i * size] = member_of(from[i]);
      to[i * size + 1] = member_of(from[i + stride]);
      if constexpr (size == 4) {
        to[i * size + 2] = member_of(from[i + 2 * stride]);
        to[i * size + 3] = member_of(from[i + 3 * stride]);
      }
    }
  } else {
    for (Count i = 0; i < count * size; ++i)
      to[i] = i % size < source.members ? member_of(from[i / size * source.word_stride + i % size * stride]) : 0;
  }
}

void make_words(const WordSource& source, Count count, Word* to) {
  if (source.format == WordFormat::bytes) return fill_words<std::uint8_t>(source, count, reinterpret_cast<std::uint8_t*>(to));
  auto* shorts = reinterpret_cast<std::uint16_t*>(to);
  if (source.format == WordFormat::shorts) return fill_words<std::uint8_t>(source, count, shorts);
  fill_words<std::uint16_t>(source, count, shorts);
}

void correct_sums(const Correction& correction, const Word* sums, Count count, Word* to) {
  const Correction c = correction;  // A copy that the stores cannot change.
#pragma omp simd
  for (Count i = 0; i < count; ++i) to[i] = sums[i] - c.left_zero * c.column_sums[i] - c.row_sum * c.right_zeros[i];
}

bool are_small_codes(const std::byte* int8s, Count count) {
  const hn::ScalableTag<std::int8_t> bytes;
  const auto* codes = reinterpret_cast<const std::int8_t*>(int8s);
  constexpr Count width = hn::MaxLanes(decltype(bytes){});
  for (; count >= width; count -= width, codes += width) {
    const auto some = hn::LoadU(bytes, codes);
    const auto beyond = hn::Or(hn::Gt(some, hn::Set(bytes, small_code_max)), hn::Lt(some, hn::Set(bytes, -small_code_max)));
    if (!hn::AllFalse(bytes, beyond)) return false;
  }
  return std::all_of(codes, codes + count, [](std::int8_t code) { return std::abs(code) <= small_code_max; });
}

// Like Dots<true>, which takes bytes, each of these sums the products of the words in each lane.

struct ShortDots {
  Whole sums;

  HWY_INLINE ShortDots() : sums(hn::Zero(Integers{})) {}

  HWY_INLINE void add(Whole left, Whole right) {
#if HWY_ARCH_X86 && HWY_TARGET == HWY_AVX2
    // One statement, or GCC multiplies ahead, for which it has too few registers.
    __m256i products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sums.raw), "=&x"(products) : "x"(left.raw), "x"(right.raw));
#elif HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
    sums.raw = _mm512_add_epi32(sums.raw, _mm512_madd_epi16(left.raw, right.raw));
#else
    const auto low = [](Whole x) HWY_ATTR { return hn::ShiftRight<16>(hn::ShiftLeft<16>(x)); };
    sums = hn::Add(sums, hn::Add(hn::Mul(low(left), low(right)), hn::Mul(hn::ShiftRight<16>(left), hn::ShiftRight<16>(right))));
#endif
  }

  HWY_INLINE Whole total() const { return sums; }
};

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2

/// Bytes without VNNI. Each pair of products is summed in 16 bits, which holds them if the right's are small.
struct SmallByteDots {
  Whole sums;

  HWY_INLINE SmallByteDots() : sums(hn::Zero(Integers{})) {}

  HWY_INLINE void add(Whole left, Whole right) {
    static constexpr auto ones = [] {
      std::array<std::int16_t, 2 * lanes> all{};
      all.fill(1);
      return all;
    }();
    decltype(sums.raw) products;
    asm("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sums.raw), "=&v"(products)
        : "v"(left.raw), "v"(right.raw), "m"(ones));
  }

  HWY_INLINE Whole total() const { return sums; }
};

#endif

#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX3

struct Bfloat16Dots {
  Vector sums;

  HWY_INLINE Bfloat16Dots() : sums(hn::Zero(tag)) {}

  HWY_INLINE void add(Whole left, Whole right) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums.raw) : "v"(left.raw), "v"(right.raw));
  }

  HWY_INLINE Vector total() const { return sums; }
};

/// Linux lets a process use the tiles only once it has asked.
bool has_matrix_tiles() {
  constexpr unsigned needed = 1U << 22U | 1U << 24U | 1U << 25U;  // AMX-BF16, AMX-TILE and AMX-INT8.
  constexpr int request_permission = 0x1023;
  constexpr int tile_data = 18;
  unsigned features = 0;
  unsigned unused = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 && (features & needed) == needed &&
         syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
}

#endif

/// GCC would construct an array in a loop, and then keep it in memory.
template <class Sums, std::size_t... Index>
HWY_INLINE std::array<Sums, sizeof...(Index)> zero_sums(std::index_sequence<Index...> /*each*/) {
  return {(void(Index), Sums{})...};
}

template <class Sums, int Rows>
HWY_NOINLINE void multiply_word_strip(const WordProduct& product, Count row) {
  const Count stride = product.left_stride;
  const auto* right = reinterpret_cast<const std::int32_t*>(product.panels);
  for (Count column = 0; column < product.columns; column += tile_columns) {
    auto sums = zero_sums<Sums>(std::make_index_sequence<Rows * tile_vectors>{});
    const Word* left = product.left + row * stride;
#pragma GCC unroll 4
    for (const Word* end = left + product.depth; left != end; ++left, right += tile_columns) {
#pragma GCC unroll 24
      for (int i = 0; i < Rows * tile_vectors; ++i) {
        sums[i].add(hn::Set(Integers{}, static_cast<std::int32_t>(left[i / tile_vectors * stride])),
                    hn::LoadU(Integers{}, right + i % tile_vectors * lanes));
      }
    }
    const hn::DFromV<decltype(sums[0].total())> kind;
    auto* const tile = reinterpret_cast<hn::TFromD<decltype(kind)>*>(product.sums + row * product.sums_stride + column);
    const Count sums_stride = product.sums_stride;
    const bool accumulates = product.accumulates;
#pragma GCC unroll 24
    for (int i = 0; i < Rows * tile_vectors; ++i) {
      auto* const place = tile + i / tile_vectors * sums_stride + i % tile_vectors * lanes;
      hn::StoreU(accumulates ? hn::Add(sums[i].total(), hn::LoadU(kind, place)) : sums[i].total(), kind, place);
    }
  }
}

template <class Sums>
void multiply_words(const WordProduct& product) {
  Count row = 0;
  for (; row + tile_rows <= product.rows; row += tile_rows) multiply_word_strip<Sums, tile_rows>(product, row);
  for (; row < product.rows; row += 2) multiply_word_strip<Sums, 2>(product, row);
}

const WordUnit* word_unit(ElementType factors) {
  const bool are_codes = is_quantized(factors);
  if (!are_codes && factors != ElementType::bfloat16) return nullptr;
#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX3
  static constexpr WordUnit tiled_bytes{WordFormat::bytes, multiply_by_tiles<AmxTiles<WordFormat::bytes>>, matrix_tile_side};
  static constexpr WordUnit tiled_bfloat16s{WordFormat::bfloat16s, multiply_by_tiles<AmxTiles<WordFormat::bfloat16s>>, matrix_tile_side};
  static constexpr WordUnit bfloat16s{WordFormat::bfloat16s, multiply_words<Bfloat16Dots>};
  static const bool is_tiled = has_matrix_tiles();
  if (is_tiled) return are_codes ? &tiled_bytes : &tiled_bfloat16s;
  if (!are_codes && __builtin_cpu_supports("avx512bf16")) return &bfloat16s;
#endif
  static constexpr WordUnit bytes{WordFormat::bytes, multiply_words<Dots<true>>, 1, !HWY_ARCH_X86};
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  static constexpr WordUnit small_bytes{WordFormat::bytes, multiply_words<SmallByteDots>};
  static constexpr WordUnit shorts{WordFormat::shorts, multiply_words<ShortDots>, 1, false, &small_bytes};
#else
  static constexpr WordUnit shorts{WordFormat::shorts, multiply_words<ShortDots>};
#endif
  static const bool is_fused = has_fused_dots();
  return !are_codes ? nullptr : is_fused ? &bytes : &shorts;
}
