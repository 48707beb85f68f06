#include "io/sources.h"

#include <algorithm>
#include <mutex>
#include <utility>
#include <vector>

#include "base/shapes.h"

namespace troupe::io {

memory::ByteSource file_source(std::shared_ptr<const InputFile> file, std::size_t start) {
  return [file = std::move(file), start](std::size_t offset, std::span<std::byte> part) {
    file->read(start + offset, part);
  };
}

memory::ByteSource file_source(std::shared_ptr<const ScratchFile> file) {
  return std::bind_front(&ScratchFile::read, std::move(file));
}

void copy_in_chunks(std::size_t size, const memory::ByteSource& source, const memory::ByteSink& sink) {
  std::vector<std::byte> chunk;
  for (std::size_t offset = 0; offset < size; offset += chunk.size()) {
    chunk.resize(std::min(chunk_bytes, size - offset));
    source(offset, chunk);
    sink(offset, chunk);
  }
}

memory::ByteSource deferred(std::function<memory::ByteSource()> prepare) {
  struct Shared {
    std::mutex mutex;
    memory::ByteSource source;
    std::exception_ptr damage;  ///< Finding it again would take each reader another pass over the file.
  };
  return [shared = std::make_shared<Shared>(), prepare = std::move(prepare)](std::size_t offset,
                                                                             std::span<std::byte> part) {
    std::unique_lock lock{shared->mutex};
    if (shared->damage) std::rethrow_exception(shared->damage);
    try {
      if (!shared->source) shared->source = prepare();
    } catch (const Unreadable&) {
      throw;
    } catch (const Refusal&) {
      shared->damage = std::current_exception();
      throw;
    }
    lock.unlock();
    shared->source(offset, part);
  };
}

memory::ByteSource mapped(memory::ByteSource source, std::size_t from_width, std::size_t to_width,
                          ElementMap map) {
  return
      [=, source = std::move(source), map = std::move(map)](std::size_t offset, std::span<std::byte> part) {
        constexpr std::size_t elements_max = 1 << 13;  // Both buffers stay in the cache.
        std::vector<std::byte> from;
        std::vector<std::byte> to;
        while (!part.empty()) {
          const std::size_t first = offset / to_width;
          const std::size_t skipped = offset % to_width;
          const std::size_t count = std::min(divide_up(skipped + part.size(), to_width), elements_max);
          from.resize(count * from_width);
          to.resize(count * to_width);
          source(first * from_width, from);
          map(first, from, to);
          const std::size_t taken = std::min(part.size(), to.size() - skipped);
          std::copy_n(&to[skipped], taken, part.begin());
          offset += taken;
          part = part.subspan(taken);
        }
      };
}

memory::ByteSource byte_swapped(memory::ByteSource source, std::size_t width) {
  return mapped(std::move(source), width, width,
                [width](std::size_t, std::span<const std::byte> from, std::span<std::byte> to) {
                  // Widths are powers of two, so flipping the low bits of an index mirrors it in its element.
                  for (std::size_t index = 0; index < to.size(); ++index)
                    to[index] = from[index ^ (width - 1)];
                });
}

StoredTensor with_clean_booleans(StoredTensor tensor) {
  if (tensor.type.element != ElementType::boolean) return tensor;
  tensor.read = [source = std::move(tensor.read)](std::size_t offset, std::span<std::byte> part) {
    source(offset, part);
    for (std::byte& flag : part) flag = std::min(flag, std::byte{1});
  };
  return tensor;
}

}  // namespace troupe::io
