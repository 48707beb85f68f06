#pragma once

#include <cstdint>
#include <cstring>

#include "base/host_device.h"

// The 16-bit floats, held as their bits. Narrowing rounds to nearest, and ties to even.
namespace troupe {

template <class To, class From>
TROUPE_HOST_DEVICE inline To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

TROUPE_HOST_DEVICE inline float from_float16(std::uint16_t bits) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  const std::uint32_t magnitude = bits & 0x7fffU;
  std::uint32_t wide = (magnitude << 13U) + (112U << 23U);
  if (magnitude >= 0x7c00U) wide |= 0x7f800000U;
  if (magnitude < 0x400U) wide = same_bits<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  return same_bits<float>(wide | (bits & 0x8000U) << 16U);
#endif
}

TROUPE_HOST_DEVICE inline std::uint16_t to_float16(float value) {
#ifdef __CUDA_ARCH__
  std::uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const std::uint32_t sign = same_bits<std::uint32_t>(value) >> 16U & 0x8000U;
  const std::uint32_t magnitude = same_bits<std::uint32_t>(value) & 0x7fffffffU;
  if (magnitude > 0x7f800000U) return sign | 0x7e00U;
  if (magnitude >= 0x47800000U) return sign | 0x7c00U;
  if (magnitude < 0x38800000U) {
    // Next to 0.5, floats are as far apart as float16's subnormals, so the addition does the rounding.
    return sign | (same_bits<std::uint32_t>(same_bits<float>(magnitude) + 0.5F) & 0x7ffU);
  }
  return sign | (magnitude - (112U << 23U) + 0xfffU + (magnitude >> 13U & 1U)) >> 13U;
#endif
}

TROUPE_HOST_DEVICE inline float from_bfloat16(std::uint16_t bits) {
  return same_bits<float>(static_cast<std::uint32_t>(bits) << 16U);
}

TROUPE_HOST_DEVICE inline std::uint16_t to_bfloat16(float value) {
  const auto bits = same_bits<std::uint32_t>(value);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return bits >> 16U | 0x40U;
  return (bits + 0x7fffU + (bits >> 16U & 1U)) >> 16U;
}

}  // namespace troupe
