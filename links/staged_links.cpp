#include <array>

#include "base/errors.h"
#include "links/link.h"
#include "links/pieces.h"
#include "memory/counter.h"

namespace troupe::links {

namespace {

/// Pinned memory for two messages, so that the host copies one while the GPU copies the other. Messages are
/// numbered from 1, and use the slots in turn.
class Staging {
 public:
  memory::Counter offered;
  memory::Counter taken;

  void abort() {
    offered.abandon();
    taken.abandon();
  }

  /// Runs one end's part. If it throws, the other end must not be left waiting.
  template <class Part>
  void abort_on_failure(const Part& part) try {
    part();
  } catch (...) {
    abort();
    throw;
  }

  void reserve(memory::Backend& gpu, Bytes message) {
    if (message <= slot_size_) return;
    release();
    for (Slot& slot : slots_) slot.memory = gpu.allocate_staging(message);
    slot_size_ = message;
  }

  void release() {
    slot_size_ = {};
    slots_ = {};
  }

  /// How many messages must have been taken before this one's slot is free.
  std::uint64_t taken_before(std::uint64_t number) const {
    return number > slots_.size() ? number - slots_.size() : 0;
  }

  /// Packs pieces of these sizes into the message's slot, which must be free.
  const Pieces& lay_out(std::uint64_t number, const Pieces& sizes) {
    Slot& slot = slots_[number % slots_.size()];
    slot.pieces.clear();
    std::size_t offset = 0;
    for (const std::span<std::byte> piece : sizes) {
      ensure(Bytes{offset + piece.size()} <= slot_size_, "a message fits the room reserved on its link");
      slot.pieces.emplace_back(slot.memory.get() + offset, piece.size());
      offset += piece.size();
    }
    return slot.pieces;
  }

  const Pieces& pieces(std::uint64_t number) const { return slots_[number % slots_.size()].pieces; }

 private:
  struct Slot {
    memory::Allocation memory;
    Pieces pieces;
  };

  std::array<Slot, 2> slots_;
  Bytes slot_size_;
};

/// The host's end waits on its stream's worker. The GPU's end only looks, and enqueues nothing that waits.
class StagedLink : public Link {
 public:
  void reserve(memory::Backend& gpu, Bytes message) override { staging_->reserve(gpu, message); }
  void release() override { staging_->release(); }
  void abort() override { staging_->abort(); }

 protected:
  std::shared_ptr<Staging> staging_ = std::make_shared<Staging>();
  std::uint64_t sends_ = 0;
  std::uint64_t receives_ = 0;
};

class UploadLink final : public StagedLink {
 public:
  bool send(memory::Stream& host, const Message& message) override {
    host.submit([staging = staging_, number = ++sends_, pieces = message.pieces] {
      if (!staging->taken.wait_for(staging->taken_before(number))) return;
      staging->abort_on_failure([&] { deliver(pieces, {.pieces = staging->lay_out(number, pieces)}); });
      staging->offered.advance();
    });
    return true;
  }

  bool receive(memory::Stream& gpu, const Message& message) override {
    if (staging_->offered.abandoned()) return true;
    if (!staging_->offered.reached(receives_ + 1)) return false;
    staging_->abort_on_failure([&] {
      copy_pieces(gpu, staging_->pieces(++receives_), message.pieces);
      copy_pieces(gpu, message.resident_sources, message.resident_targets);
    });
    gpu.notify([staging = staging_] { staging->taken.advance(); });
    return true;
  }
};

class DownloadLink final : public StagedLink {
 public:
  bool send(memory::Stream& gpu, const Message& message) override {
    if (staging_->taken.abandoned()) return true;
    if (!staging_->taken.reached(staging_->taken_before(sends_ + 1))) return false;
    staging_->abort_on_failure([&] {
      copy_pieces(gpu, message.pieces, staging_->lay_out(++sends_, message.pieces));
      copy_pieces(gpu, message.resident_sources, message.resident_targets);
    });
    gpu.notify([staging = staging_] { staging->offered.advance(); });
    return true;
  }

  bool receive(memory::Stream& host, const Message& message) override {
    host.submit([staging = staging_, number = ++receives_, message] {
      if (!staging->offered.wait_for(number)) return;
      staging->abort_on_failure([&] { deliver(staging->pieces(number), message); });
      staging->taken.advance();
    });
    return true;
  }
};

}  // namespace

std::unique_ptr<Link> make_upload_link() { return std::make_unique<UploadLink>(); }
std::unique_ptr<Link> make_download_link() { return std::make_unique<DownloadLink>(); }

}  // namespace troupe::links
