// Conversions and transposition. vectors.cpp includes this once for each instruction set.

HWY_INLINE Vector get(const float* from) { return hn::LoadU(tag, from); }
HWY_INLINE void put(Vector value, float* to) { hn::StoreU(value, tag, to); }

// Every other one of two vectors' worth.
#if HWY_TARGET == HWY_SCALAR
HWY_INLINE Vector get_even(const float* from) { return get(from); }
HWY_INLINE Vector get_odd(const float* from) { return get(from + 1); }
#else
HWY_INLINE Vector get_even(const float* from) { return hn::ConcatEven(tag, get(from + lanes), get(from)); }
HWY_INLINE Vector get_odd(const float* from) { return hn::ConcatOdd(tag, get(from + lanes), get(from)); }
#endif

/// The last vector overlaps the one before, so that nothing outside the run is touched.
HWY_INLINE void copy_run(const float* from, Count stride, Count count, float* to) {
  const Count last = count - lanes;
  if (stride == 1 && last >= 0) {
    for (Count i = 0; i < last; i += lanes) put(get(from + i), to + i);
    put(get(from + last), to + last);
  } else if (stride == 2 && last > 0) {
    for (Count i = 0; i < last; i += lanes) put(get_even(from + 2 * i), to + i);
    put(get_odd(from + 2 * last - 1), to + last);
  } else {
    for (Count i = 0; i < count; ++i) to[i] = from[i * stride];
  }
}

void copy_runs(const float* from, Count stride, std::span<const Run> runs, float* to) {
  for (const Run& run : runs) copy_run(from + run.from, stride, run.count, to + run.to);
}

using Words = hn::RebindToUnsigned<Tag>;
using HalfWords = hn::Rebind<std::uint16_t, Tag>;
using Halves = hn::Rebind<hwy::float16_t, Tag>;

// Where the processor cannot convert float16, Highway's stand-in does not round, and loses infinities.
inline constexpr bool converts_float16 =
    HWY_ARCH_X86 ? HWY_TARGET <= HWY_AVX2 : HWY_ARCH_ARM_A64 && lanes > 1;

using Integers = hn::RebindToSigned<Tag>;

template <class Stored>
Count widen_integers(const std::byte* from, Count count, float* to) {
  Count i = 0;
  for (; i + lanes <= count; i += lanes) {
    const auto stored = hn::LoadU(hn::Rebind<Stored, Tag>{}, reinterpret_cast<const Stored*>(from) + i);
    if constexpr (sizeof(Stored) == sizeof(float)) {
      put(hn::ConvertTo(tag, stored), to + i);
    } else {
      put(hn::ConvertTo(tag, hn::PromoteTo(Integers{}, stored)), to + i);
    }
  }
  return i;
}

/// Stops at a number beyond int32, which the instruction would not wrap around.
Count narrow_to_integers(ElementType element, const float* from, Count count, std::byte* to) {
  const hn::Rebind<std::uint8_t, Tag> bytes;
  Count i = 0;
  for (; i + lanes <= count && hn::AllTrue(tag, hn::Lt(hn::Abs(get(from + i)), all(0x1p31F))); i += lanes) {
    const auto integers = hn::ConvertTo(Integers{}, get(from + i));
    if (element == ElementType::int32) {
      hn::StoreU(integers, Integers{}, reinterpret_cast<std::int32_t*>(to) + i);
    } else {
      hn::StoreU(hn::DemoteTo(bytes, hn::And(integers, hn::Set(Integers{}, 0xff))), bytes,
                 reinterpret_cast<std::uint8_t*>(to) + i);
    }
  }
  return i;
}

/// Returns how many elements it did; the caller does the rest one at a time.
Count widen_run(ElementType element, std::byte* from, Count count, float* to) {
  const auto* half_words = reinterpret_cast<const std::uint16_t*>(from);
  Count i = 0;
  if (element == ElementType::float32) {
    std::memmove(to, from, count * sizeof(float));
    return count;
  }
  if (element == ElementType::int32) return widen_integers<std::int32_t>(from, count, to);
  if (element == ElementType::int8) return widen_integers<std::int8_t>(from, count, to);
  if (element == ElementType::uint8) return widen_integers<std::uint8_t>(from, count, to);
  if (element == ElementType::boolean) {
    for (; i + lanes <= count; i += lanes) {
      const auto bytes =
          hn::LoadU(hn::Rebind<std::uint8_t, Tag>{}, reinterpret_cast<const std::uint8_t*>(from) + i);
      put(hn::Min(hn::ConvertTo(tag, hn::PromoteTo(Integers{}, bytes)), all(1)), to + i);
    }
  } else if (element == ElementType::bfloat16) {
    for (; i + lanes <= count; i += lanes) {
      put(hn::BitCast(tag, hn::ShiftLeft<16>(hn::PromoteTo(Words{}, hn::LoadU(HalfWords{}, half_words + i)))),
          to + i);
    }
  } else if (converts_float16) {
    for (; i + lanes <= count; i += lanes) {
      put(hn::PromoteTo(tag, hn::BitCast(Halves{}, hn::LoadU(HalfWords{}, half_words + i))), to + i);
    }
  }
  return i;
}

HWY_INLINE float widen_one(ElementType element, std::byte* from, Count index) {
  if (element == ElementType::boolean) return from[index] == std::byte{0} ? 0 : 1;
  if (is_quantized(element)) return static_cast<float>(portable::load<std::int64_t>(from, element, index));
  return portable::load<float>(from, element, index);
}

void widen(ElementType element, std::byte* from, Count stride, Count count, float* to) {
  Count i = stride == 1 ? widen_run(element, from, count, to) : 0;
  if (stride == 0 && count >= lanes) {
    const Vector repeated = hn::Set(tag, widen_one(element, from, 0));
    for (; i + lanes <= count; i += lanes) put(repeated, to + i);
  }
  if (element == ElementType::float32) {
    return copy_run(reinterpret_cast<const float*>(from) + i * stride, stride, count - i, to + i);
  }
  for (; i < count; ++i) to[i] = widen_one(element, from, i * stride);
}

HWY_INLINE auto round_to_bfloat16(Vector value) {
  const Words words;
  const auto bits = hn::BitCast(words, hn::IfThenElse(hn::IsNaN(value), all(NAN), value));
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
  const auto rounded = hn::ShiftRight<16>(hn::Add(hn::Add(bits, odd), hn::Set(words, 0x7fff)));
  return hn::DemoteTo(HalfWords{}, hn::BitCast(Integers{}, rounded));
}

void narrow(ElementType element, const float* from, Count count, std::byte* to) {
  auto* half_words = reinterpret_cast<std::uint16_t*>(to);
  Count i = 0;
  if (element == ElementType::float32) {
    if (reinterpret_cast<float*>(to) != from) std::memcpy(to, from, count * sizeof(float));
    return;
  }
  if (is_quantized(element)) {
    i = narrow_to_integers(element, from, count, to);
  } else if (element == ElementType::boolean) {
    const hn::Rebind<std::uint8_t, Tag> bytes;
    for (; i + lanes <= count; i += lanes) {
      const Vector truth = hn::IfThenZeroElse(hn::Eq(get(from + i), all(0)), all(1));
      const auto integers = hn::ConvertTo(Integers{}, truth);
      hn::StoreU(hn::DemoteTo(bytes, integers), bytes, reinterpret_cast<std::uint8_t*>(to) + i);
    }
  } else if (element == ElementType::bfloat16) {
    for (; i + lanes <= count; i += lanes)
      hn::StoreU(round_to_bfloat16(get(from + i)), HalfWords{}, half_words + i);
  } else if (converts_float16) {
    for (; i + lanes <= count; i += lanes) {
      hn::StoreU(hn::BitCast(HalfWords{}, hn::DemoteTo(Halves{}, get(from + i))), HalfWords{},
                 half_words + i);
    }
  }
  for (; i < count; ++i) portable::convert(to, element, i, from[i]);
}

#if HWY_TARGET != HWY_SCALAR
/// Four floats from each of several runs, side by side.
template <class Part>
HWY_INLINE hn::Vec<Part> get_fours(Part part, const float* from, Count stride) {
  constexpr Count runs = hn::MaxLanes(Part{}) / 4;
  if constexpr (runs == 1) {
    return hn::LoadU(part, from);
  } else {
    const hn::Half<Part> half;
    return hn::Combine(part, get_fours(half, from + runs / 2 * stride, stride),
                       get_fours(half, from, stride));
  }
}
#endif

/// The first four columns of `lanes` rows.
HWY_INLINE std::array<Vector, 4> get_transposed(const float* from, [[maybe_unused]] Count stride) {
#if HWY_TARGET == HWY_SCALAR
  return {get(from), get(from + 1), get(from + 2), get(from + 3)};
#else
  const Vector a = get_fours(tag, from, 4 * stride);
  const Vector b = get_fours(tag, from + stride, 4 * stride);
  const Vector c = get_fours(tag, from + 2 * stride, 4 * stride);
  const Vector d = get_fours(tag, from + 3 * stride, 4 * stride);
  const Vector low_ac = hn::InterleaveLower(tag, a, c);
  const Vector low_bd = hn::InterleaveLower(tag, b, d);
  const Vector high_ac = hn::InterleaveUpper(tag, a, c);
  const Vector high_bd = hn::InterleaveUpper(tag, b, d);
  return {hn::InterleaveLower(tag, low_ac, low_bd), hn::InterleaveUpper(tag, low_ac, low_bd),
          hn::InterleaveLower(tag, high_ac, high_bd), hn::InterleaveUpper(tag, high_ac, high_bd)};
#endif
}

void transpose(const float* from, Count from_stride, Count rows, Count columns, float* to, Count to_stride) {
  for (Count row = 0; row < rows; row += lanes) {
    const Count height = std::min(lanes, rows - row);
    Count column = 0;
    for (; height == lanes && columns >= 4 && column < columns; column += 4) {
      column = std::min(column, columns - 4);  // The last four overlap those before.
      const std::array four = get_transposed(from + row * from_stride + column, from_stride);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) put(four[i], to + (column + i) * to_stride + row);
    }
    for (; column < columns; ++column) {
      for (Count i = row; i < row + height; ++i) to[column * to_stride + i] = from[i * from_stride + column];
    }
  }
}
