#pragma once

#include <cstddef>

#include "base/host_device.h"
#include "troupe/tensor_type.h"

namespace troupe {

TROUPE_HOST_DEVICE constexpr std::size_t byte_width(ElementType type) {
  switch (type) {
    case ElementType::int8:
    case ElementType::uint8:
    case ElementType::boolean: return 1;
    case ElementType::float16:
    case ElementType::bfloat16:
    case ElementType::int16:
    case ElementType::uint16: return 2;
    case ElementType::float32:
    case ElementType::int32:
    case ElementType::uint32: return 4;
    default: return 8;
  }
}

TROUPE_HOST_DEVICE constexpr bool is_floating(ElementType type) { return type <= ElementType::float64; }

TROUPE_HOST_DEVICE constexpr bool is_signed_integer(ElementType type) {
  return type >= ElementType::int8 && type <= ElementType::int64;
}

TROUPE_HOST_DEVICE constexpr bool is_unsigned_integer(ElementType type) {
  return type >= ElementType::uint8 && type <= ElementType::uint64;
}

}  // namespace troupe
