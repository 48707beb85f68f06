#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "base/elements.h"
#include "base/half.h"

// Thirteen element types are stored, but only four are computed in: float, double, int64 and uint64. Loads
// and stores convert, by a branch that all the threads of a launch take alike.
namespace troupe::kernels::portable {

template <class Stored>
TROUPE_HOST_DEVICE inline Stored& at(std::byte* data, std::int64_t index) {
  return reinterpret_cast<Stored*>(data)[index];
}

/// T is the type that `element` is computed in.
template <class T>
TROUPE_HOST_DEVICE inline T load(std::byte* data, ElementType element, std::int64_t index) {
  if constexpr (std::is_same_v<T, float>) {
    if (element == ElementType::float32) return at<float>(data, index);
    const std::uint16_t bits = at<std::uint16_t>(data, index);
    return element == ElementType::float16 ? from_float16(bits) : from_bfloat16(bits);
  } else if constexpr (std::is_same_v<T, std::int64_t>) {
    switch (element) {
      case ElementType::int64: return at<std::int64_t>(data, index);
      case ElementType::int32: return at<std::int32_t>(data, index);
      case ElementType::int16: return at<std::int16_t>(data, index);
      case ElementType::int8: return at<std::int8_t>(data, index);
      case ElementType::uint32: return at<std::uint32_t>(data, index);
      case ElementType::uint16: return at<std::uint16_t>(data, index);
      case ElementType::uint8: return at<std::uint8_t>(data, index);
      default: return at<std::uint8_t>(data, index) != 0;
    }
  } else {
    return at<T>(data, index);
  }
}

/// For moving elements without looking at them.
TROUPE_HOST_DEVICE inline std::uint64_t load_bits(std::byte* data, ElementType element, std::int64_t index) {
  switch (byte_width(element)) {
    case 1: return at<std::uint8_t>(data, index);
    case 2: return at<std::uint16_t>(data, index);
    case 4: return at<std::uint32_t>(data, index);
    default: return at<std::uint64_t>(data, index);
  }
}

TROUPE_HOST_DEVICE inline void store_bits(std::byte* data, ElementType element, std::int64_t index,
                                          std::uint64_t bits) {
  switch (byte_width(element)) {
    case 1: at<std::uint8_t>(data, index) = static_cast<std::uint8_t>(bits); break;
    case 2: at<std::uint16_t>(data, index) = static_cast<std::uint16_t>(bits); break;
    case 4: at<std::uint32_t>(data, index) = static_cast<std::uint32_t>(bits); break;
    default: at<std::uint64_t>(data, index) = bits;
  }
}

/// T is the type that `element` is computed in.
template <class T>
TROUPE_HOST_DEVICE inline void store(std::byte* data, ElementType element, std::int64_t index, T value) {
  if constexpr (std::is_same_v<T, float>) {
    if (element == ElementType::float32) {
      at<float>(data, index) = value;
    } else {
      at<std::uint16_t>(data, index) =
          element == ElementType::float16 ? to_float16(value) : to_bfloat16(value);
    }
  } else if constexpr (std::is_same_v<T, std::int64_t>) {
    store_bits(data, element, index, element == ElementType::boolean ? value != 0 : value);
  } else {
    at<T>(data, index) = value;
  }
}

/// Rounds to the neighbour whose last bit is odd, so that rounding again to 16 bits is like rounding once.
TROUPE_HOST_DEVICE inline float round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  if (nearest == value || std::isnan(value)) return nearest;
  const bool overshot = value > 0 ? nearest > value : nearest < value;
  return same_bits<float>((same_bits<std::uint32_t>(nearest) - (overshot ? 1U : 0U)) | 1U);
}

/// An integer's bits. C++ leaves floats beyond 64 bits undefined; they saturate here, and NaN gives 0.
template <class T>
TROUPE_HOST_DEVICE inline std::uint64_t truncate(T value, ElementType element) {
  if constexpr (std::is_floating_point_v<T>) {
    if (element == ElementType::uint64 && value >= T(0x1p63)) {
      return value >= T(0x1p64) ? UINT64_MAX : static_cast<std::uint64_t>(value);
    }
    if (value >= T(0x1p63)) return INT64_MAX;
    if (value > T(-0x1p63)) return static_cast<std::int64_t>(value);
    return value < 0 ? INT64_MIN : 0;
  } else {
    return value;
  }
}

/// Stores a value as any element type.
template <class T>
TROUPE_HOST_DEVICE inline void convert(std::byte* data, ElementType element, std::int64_t index, T value) {
  if (element == ElementType::float64) {
    at<double>(data, index) = static_cast<double>(value);
  } else if (element == ElementType::float32 || (std::is_same_v<T, float> && is_floating(element))) {
    store(data, element, index, static_cast<float>(value));
  } else if (is_floating(element)) {
    store(data, element, index, round_to_odd(static_cast<double>(value)));
  } else {
    store_bits(data, element, index, element == ElementType::boolean ? value != 0 : truncate(value, element));
  }
}

}  // namespace troupe::kernels::portable
