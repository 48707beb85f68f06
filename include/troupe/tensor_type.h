#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <type_traits>
#include <vector>

#include "troupe/bytes.h"

namespace troupe {

enum class ElementType : std::uint8_t {
  float32,
  float16,
  bfloat16,
  float64,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  boolean,
};

/// The element type that stores a C++ arithmetic type.
template <class T>
  requires std::is_arithmetic_v<T> && (sizeof(T) <= 8)
constexpr ElementType element_type_of() {
  using enum ElementType;
  if (std::is_same_v<T, bool>) return boolean;
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? float32 : float64;
  if (std::is_signed_v<T>)
    return sizeof(T) == 1 ? int8 : sizeof(T) == 2 ? int16 : sizeof(T) == 4 ? int32 : int64;
  return sizeof(T) == 1 ? uint8 : sizeof(T) == 2 ? uint16 : sizeof(T) == 4 ? uint32 : uint64;
}

/// Sizes by axis, outermost first. A scalar has none, and a size may be 0.
using Shape = std::vector<std::int64_t>;

/// Shapes by input name.
using Shapes = std::map<std::string, Shape, std::less<>>;

struct TensorType {
  ElementType element = ElementType::float32;
  Shape shape;

  /// The size when stored densely. Throws Refusal if that overflows.
  Bytes bytes() const;

  friend auto operator<=>(const TensorType&, const TensorType&) = default;
};

std::string to_string(ElementType type);        ///< "float32"
std::string to_string(const Shape& shape);      ///< "[8, 128]"
std::string to_string(const TensorType& type);  ///< "float32[8, 128]"

}  // namespace troupe
