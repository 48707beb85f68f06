#pragma once

#include <map>
#include <tuple>

#include "pipeline/compile/layout/global_order.h"

namespace troupe::pipeline {

/// The arenas of a serving pipeline. Micro-batches move one stage on with every tick, and take the places of
/// each ring in turn, so programs of different shapes can follow each other without a pause. A stage block's
/// ring has two places, which overlap; a value that skips stages has a slot for each tick that it waits.
class SlotRings {
 public:
  explicit SlotRings(const Plan& plan)
      : rank_of_stage_(plan.schedule.rank_of_stage), arenas_(plan.devices.size()) {}

  /// Widens the rings that are too small for a forward-only program, which moves the others. No ring needs
  /// more places than there will be micro-batches.
  void make_room(const Program& program, std::int64_t micro_batch_count);

  /// How many micro-batches a replica has been given before.
  struct Turn {
    std::uint64_t in_all = 0;
    std::uint64_t in_request = 0;
  };

  /// Gives a micro-batch its places.
  Part part(SharedProgram program, std::int64_t micro_batch, Turn turns) const;

  const std::vector<memory::Footprint>& arenas() const { return arenas_; }

 private:
  /// The stage, the source, and whether its blocks are stage blocks.
  using Key = std::tuple<int, int, bool>;

  struct Ring {
    Block widest;
    Bytes start;
    Bytes end;
  };

  static Key key_of(const Block& block) {
    return {block.stage, block.source, block.message_area.has_value()};
  }
  int depth_of(const Block& block) const;
  memory::Footprint footprint_of(const Block& widest) const;

  std::vector<int> rank_of_stage_;
  std::int64_t micro_batch_count_ = 1;
  std::map<Key, Ring> rings_;
  std::vector<memory::Footprint> arenas_;
};

}  // namespace troupe::pipeline
