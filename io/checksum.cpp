#include "io/checksum.h"

#include <zlib.h>

#include "base/errors.h"
#include "io/sources.h"

namespace troupe::io {
namespace {

std::uint32_t extend_checksum(std::uint32_t checksum, std::span<const std::byte> bytes) {
  return ::crc32_z(checksum, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

}  // namespace

std::uint32_t checksum_of(std::string_view bytes) {
  return extend_checksum(0, std::as_bytes(std::span{bytes}));
}

std::uint32_t checksum_of(const StoredTensor& tensor) {
  std::uint32_t checksum = 0;
  copy_in_chunks(tensor.type.bytes().count(), tensor.read,
                 [&](std::size_t /*offset*/, auto chunk) { checksum = extend_checksum(checksum, chunk); });
  return checksum;
}

std::uint32_t joined_checksum(std::uint32_t first, std::uint32_t second, std::size_t second_bytes) {
  return ::crc32_combine(first, second, static_cast<z_off_t>(second_bytes));
}

void ScatteredChecksum::add(std::size_t offset, std::span<const std::byte> part) {
  if (part.empty()) return;
  Stretch stretch{offset + part.size(), extend_checksum(0, part)};

  const std::lock_guard lock{mutex_};
  const auto after = stretches_.lower_bound(offset);
  const auto none = stretches_.end();
  const auto before = after == stretches_.begin() ? none : std::prev(after);
  ensure((before == none || before->second.end <= offset) && (after == none || stretch.end <= after->first),
         "each part of a tensor is written once");
  const auto extend = [](Stretch& first, const Stretch& second) {
    first = {second.end, joined_checksum(first.checksum, second.checksum, second.end - first.end)};
  };
  if (after != none && after->first == stretch.end) {
    extend(stretch, after->second);
    stretches_.erase(after);
  }
  if (before != none && before->second.end == offset) {
    extend(before->second, stretch);
  } else {
    stretches_.emplace(offset, stretch);
  }
}

std::optional<std::uint32_t> ScatteredChecksum::of_first(std::size_t size) const {
  const std::lock_guard lock{mutex_};
  if (stretches_.empty() && size == 0) return 0;
  const auto whole = stretches_.find(0);
  if (stretches_.size() != 1 || whole == stretches_.end() || whole->second.end != size) return std::nullopt;
  return whole->second.checksum;
}

}  // namespace troupe::io
