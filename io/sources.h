#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>

#include "io/file.h"
#include "io/stored_tensor.h"

// The layers that turn the bytes of a file into those of a StoredTensor.

namespace troupe::io {

static_assert(std::endian::native == std::endian::little, "files are taken to be in native order by default");

/// How much is held in memory at a time when a whole tensor passes through.
inline constexpr std::size_t chunk_bytes = 1 << 20;

/// The file from `start` on.
memory::ByteSource file_source(std::shared_ptr<const InputFile> file, std::size_t start);
memory::ByteSource file_source(std::shared_ptr<const ScratchFile> file);

inline void read_zeros(std::size_t /*offset*/, std::span<std::byte> part) {
  std::ranges::fill(part, std::byte{});
}

/// Passes the first `size` bytes on in order, a chunk at a time.
void copy_in_chunks(std::size_t size, const memory::ByteSource& source, const memory::ByteSink& sink);

/// Puts off `prepare` until the first read.
memory::ByteSource deferred(std::function<memory::ByteSource()> prepare);

/// Turns some consecutive elements, starting with number `first`, into as many others.
using ElementMap =
    std::function<void(std::size_t first, std::span<const std::byte> from, std::span<std::byte> to)>;

/// Applies `map` to whole elements, also where a part starts or ends within one.
memory::ByteSource mapped(memory::ByteSource source, std::size_t from_width, std::size_t to_width,
                          ElementMap map);

memory::ByteSource byte_swapped(memory::ByteSource source, std::size_t width);

/// Reads every true boolean as 1, which kernels rely on and files do not promise.
StoredTensor with_clean_booleans(StoredTensor tensor);

}  // namespace troupe::io
