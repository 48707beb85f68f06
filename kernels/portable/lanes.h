#pragma once

#include "kernels/kernel.h"
#include "kernels/portable/scalars.h"

// A GPU keeps an array in registers only if every index into it is a constant.
#ifdef __CUDA_ARCH__
#define TROUPE_UNROLL _Pragma("unroll")
#else
#define TROUPE_UNROLL
#endif

// A GPU reaches its memory's speed only if each thread moves 16 bytes at a time. So a work may take `Size`
// neighbours at once: either one element of any type, or an octet of a type with 2 or 4 bytes.
namespace troupe::kernels::portable {

inline constexpr int octet_size = 8;

/// A row's elements go by in runs, which are cut so that whole ones are aligned in the output.
template <int Size>
struct Run {
  std::int64_t first = 0;
  int count = 0;  ///< Not positive beyond the end of the row.

  /// `start` is where the row starts in the output.
  TROUPE_HOST_DEVICE Run(std::int64_t number, std::int64_t length, std::int64_t start) {
    const std::int64_t end = (number + 1) * Size - (start & (Size - 1));
    first = end < Size ? 0 : end - Size;
    count = Size == 1 ? 1 : static_cast<int>(smaller(end, length) - first);
  }

  /// By default, the most that a row of that length can have.
  TROUPE_HOST_DEVICE static std::int64_t count_in(std::int64_t length, std::int64_t start = Size - 1) {
    return (length + (start & (Size - 1)) + Size - 1) / Size;
  }
};

/// Where some neighbours lie in a tensor. Those beyond `count` read as 0, and are not written.
struct Strip {
  std::byte* data;
  ElementType element;
  std::int64_t first;
  int count = octet_size;
  int stride = 1;  ///< Or 0, to read one element again and again.
};

/// Eight elements as they are stored.
class Octet {
 public:
  TROUPE_HOST_DEVICE static Octet read(const Strip& strip) {
    Octet octet;
    if (strip.count <= 0) return octet;
    std::byte* start = start_of(strip);
    if (is_one_access(strip)) {
      octet.packets_[0] = at<Packet>(start, 0);
      if (!is_short(strip)) octet.packets_[1] = at<Packet>(start, 1);
    } else if (is_short(strip)) {
      up_to(strip.count, [&](int i) {
        octet.word(i / 2) |= std::uint32_t{at<std::uint16_t>(start, std::int64_t{i} * strip.stride)}
                             << i % 2 * 16;
      });
    } else {
      up_to(strip.count,
            [&](int i) { octet.word(i) = at<std::uint32_t>(start, std::int64_t{i} * strip.stride); });
    }
    return octet;
  }

  TROUPE_HOST_DEVICE void write(const Strip& strip) const {
    std::byte* start = start_of(strip);
    if (is_one_access(strip)) {
      at<Packet>(start, 0) = packets_[0];
      if (!is_short(strip)) at<Packet>(start, 1) = packets_[1];
    } else if (is_short(strip)) {
      up_to(strip.count, [&](int i) { at<std::uint16_t>(start, i) = half(i); });
    } else {
      up_to(strip.count, [&](int i) { at<std::uint32_t>(start, i) = word(i); });
    }
  }

  TROUPE_HOST_DEVICE static Octet encode(const float* values, ElementType element) {
    Octet octet;
    if (element == ElementType::float32) {
      up_to(octet_size, [&](int i) { octet.word(i) = same_bits<std::uint32_t>(values[i]); });
    } else if (element == ElementType::float16) {
      up_to(octet_size,
            [&](int i) { octet.word(i / 2) |= std::uint32_t{to_float16(values[i])} << i % 2 * 16; });
    } else {
      up_to(octet_size / 2, [&](int i) { octet.word(i) = bfloat16_pair(values + i + i); });
    }
    return octet;
  }

  TROUPE_HOST_DEVICE void decode(ElementType element, float* values) const {
    if (element == ElementType::bfloat16) {
      up_to(octet_size, [&](int i) { values[i] = from_bfloat16(half(i)); });
    } else if (element == ElementType::float16) {
      up_to(octet_size, [&](int i) { values[i] = from_float16(half(i)); });
    } else {
      up_to(octet_size, [&](int i) { values[i] = same_bits<float>(word(i)); });
    }
  }

 private:
  struct alignas(vector_alignment) Packet {
    std::uint32_t words[4];
  };

  template <class Action>
  TROUPE_HOST_DEVICE static void up_to(int count, Action action) {
    TROUPE_UNROLL
    for (int i = 0; i < octet_size; ++i) {
      if (i < count) action(i);
    }
  }

  TROUPE_HOST_DEVICE static bool is_short(const Strip& strip) { return byte_width(strip.element) == 2; }

  TROUPE_HOST_DEVICE static std::byte* start_of(const Strip& strip) {
    return strip.data + strip.first * (is_short(strip) ? 2 : 4);
  }

  TROUPE_HOST_DEVICE static bool is_one_access(const Strip& strip) {
    return strip.count == octet_size && strip.stride == 1 &&
           reinterpret_cast<std::uintptr_t>(start_of(strip)) % vector_alignment == 0;
  }

  TROUPE_HOST_DEVICE static std::uint32_t bfloat16_pair(const float* values) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    std::uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(values[1]), "f"(values[0]));
    return pair;
#else
    return std::uint32_t{to_bfloat16(values[1])} << 16U | to_bfloat16(values[0]);
#endif
  }

  TROUPE_HOST_DEVICE std::uint32_t& word(int i) { return packets_[i / 4].words[i % 4]; }
  TROUPE_HOST_DEVICE std::uint32_t word(int i) const { return packets_[i / 4].words[i % 4]; }
  TROUPE_HOST_DEVICE std::uint16_t half(int i) const { return word(i / 2) >> i % 2 * 16; }

  Packet packets_[2]{};
};

/// Moves elements without looking at them.
template <int Size>
TROUPE_HOST_DEVICE void copy_strip(const Strip& from, const Strip& to) {
  if constexpr (Size == 1) {
    store_bits(to.data, to.element, to.first,
               from.count > 0 ? load_bits(from.data, from.element, from.first) : 0);
  } else {
    Octet::read(from).write(to);
  }
}

/// A value for each of `Size` neighbours.
template <class T, int Size>
struct Lanes {
  T of[Size];

  template <class Formula>
  TROUPE_HOST_DEVICE static Lanes from(Formula formula) {
    Lanes lanes;
    TROUPE_UNROLL
    for (int i = 0; i < Size; ++i) lanes.of[i] = formula(i);
    return lanes;
  }

  TROUPE_HOST_DEVICE T operator[](int lane) const { return of[lane]; }

  template <class Join>
  TROUPE_HOST_DEVICE T fold(Join join) const {
    T total = of[0];
    TROUPE_UNROLL
    for (int i = 1; i < Size; ++i) total = join(total, of[i]);
    return total;
  }

  TROUPE_HOST_DEVICE void write(const Strip& strip) const {
    if constexpr (Size == 1) {
      store(strip.data, strip.element, strip.first, of[0]);
    } else {
      Octet::encode(of, strip.element).write(strip);
    }
  }
};

/// Octets are only ever summed, which spares them a choice for each lane.
template <class T, int Size>
TROUPE_HOST_DEVICE Lanes<T, Size> combine_lanes(Reduction reduction, const Lanes<T, Size>& a,
                                                const Lanes<T, Size>& b) {
  return Lanes<T, Size>::from(
      [&](int i) { return combine(Size == 1 ? reduction : Reduction::sum, a[i], b[i]); });
}

/// The values of several strips.
template <class T, int Size, int Count>
struct Tile {
  Lanes<T, Size> of[Count];

  /// Starts all its loads before it uses any, so that they wait for memory together.
  template <class Find>
  TROUPE_HOST_DEVICE explicit Tile(Find strip_of) {
    if constexpr (Size == 1) {
      TROUPE_UNROLL
      for (int k = 0; k < Count; ++k) {
        const Strip strip = strip_of(k);
        of[k].of[0] = strip.count > 0 ? load<T>(strip.data, strip.element, strip.first) : 0;
      }
    } else {
      const auto octets = Lanes<Octet, Count>::from([&](int k) { return Octet::read(strip_of(k)); });
      TROUPE_UNROLL
      for (int k = 0; k < Count; ++k) octets.of[k].decode(strip_of(k).element, of[k].of);
    }
  }

  TROUPE_HOST_DEVICE const Lanes<T, Size>& operator[](int strip) const { return of[strip]; }
};

}  // namespace troupe::kernels::portable
