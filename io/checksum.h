#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>

#include "io/stored_tensor.h"

// Checksums are CRC-32, as in ZIP archives and Python's zlib.crc32.

namespace troupe::io {

std::uint32_t checksum_of(std::string_view bytes);

/// Reads the whole tensor, a part at a time.
std::uint32_t checksum_of(const StoredTensor& tensor);

/// The checksum of two stretches of bytes, one after the other.
std::uint32_t joined_checksum(std::uint32_t first, std::uint32_t second, std::size_t second_bytes);

/// The checksum of bytes that arrive in any order, from any thread.
class ScatteredChecksum {
 public:
  /// Throws Error if some of the part has arrived before.
  void add(std::size_t offset, std::span<const std::byte> part);

  /// Absent unless exactly the first `size` bytes have arrived.
  std::optional<std::uint32_t> of_first(std::size_t size) const;

 private:
  struct Stretch {
    std::size_t end;
    std::uint32_t checksum;
  };

  mutable std::mutex mutex_;
  std::map<std::size_t, Stretch> stretches_;  ///< By start. Neighbours are joined, so there are few.
};

}  // namespace troupe::io
