#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "troupe/tensor_type.h"

// A format, as TensorWriter sees it, is a function that gives each tensor its offset in the file and returns
// everything else that the file holds. The offsets do not depend on the checksums, so it is called before the
// tensors are written, and again afterwards.

namespace troupe::io {

struct FramedTensor {
  std::string name;
  TensorType type;
  std::size_t offset = 0;
  std::uint32_t checksum = 0;
};

struct FramePiece {
  std::size_t offset = 0;
  std::string bytes;
};

using Frame = std::vector<FramePiece>;

/// Appends a number as `width` bytes, lowest first.
inline void append_number(std::string& bytes, std::uint64_t number, int width) {
  for (int index = 0; index < width; ++index) bytes += static_cast<char>(number >> (8 * index));
}

/// Reads up to 8 bytes, lowest first.
inline std::uint64_t number_in(std::string_view bytes) {
  std::uint64_t number = 0;
  for (std::size_t index = bytes.size(); index-- > 0;)
    number = number << 8U | static_cast<std::uint8_t>(bytes[index]);
  return number;
}

}  // namespace troupe::io
