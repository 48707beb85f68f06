#include "pipeline/compile/layout/slot_rings.h"

namespace troupe::pipeline {

/// A slot for each tick that a value waits, and one more, so that a transfer can overlap compute.
int SlotRings::depth_of(const Block& block) const {
  return static_cast<int>(std::min<std::int64_t>(block.stage - block.source + 1, micro_batch_count_));
}

memory::Footprint SlotRings::footprint_of(const Block& widest) const {
  if (!widest.message_area) return {widest.use, widest.size * depth_of(widest)};
  const Bytes messages = std::min(widest.message_area->total(), widest.size);
  return memory::Footprint{memory::Use::workspace, widest.size - messages} +
         memory::Footprint{memory::Use::links, messages + widest.message_area->beyond};
}

void SlotRings::make_room(const Program& program, std::int64_t micro_batch_count) {
  micro_batch_count_ = std::max(micro_batch_count_, micro_batch_count);
  for (const Block& block : program.blocks) {
    Block& widest = rings_.try_emplace(key_of(block), Ring{block}).first->second.widest;
    widest.size = std::max(widest.size, memory::aligned(block.size));
    if (!block.message_area) continue;
    widest.message_area =
        Block::MessageArea{std::max(widest.message_area->incoming, block.message_area->incoming),
                           std::max(widest.message_area->outgoing, block.message_area->outgoing),
                           std::max(widest.message_area->beyond, block.message_area->beyond)};
  }
  std::ranges::fill(arenas_, memory::Footprint{});
  for (auto& [key, ring] : rings_) {
    memory::Footprint& arena = arenas_[rank_of_stage_[ring.widest.stage]];
    ring.start = arena.total();
    ring.end = (arena += footprint_of(ring.widest)).total();
  }
}

Part SlotRings::part(SharedProgram program, std::int64_t micro_batch, Turn turns) const {
  // A lone request's stage blocks are laid out so that its first micro-batch is not turned.
  const std::uint64_t turn = micro_batch_count_ == endless ? turns.in_all : turns.in_request;
  Part part{std::move(program), micro_batch, {}, turn % 2 == 1};
  part.offsets.reserve(part.program->blocks.size());
  for (const Block& block : part.program->blocks) {
    const Ring& ring = rings_.at(key_of(block));
    if (block.message_area) {
      part.offsets.push_back(part.is_turned ? ring.end - block.size : ring.start);
    } else {
      part.offsets.push_back(ring.start + ring.widest.size * (turn % depth_of(block)));
    }
  }
  return part;
}

}  // namespace troupe::pipeline
