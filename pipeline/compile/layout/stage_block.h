#pragma once

#include "memory/placement.h"
#include "pipeline/compile/layout/program.h"

namespace troupe::pipeline {

/// Lays out the one block in which a serving stage keeps a micro-batch: its messages at one end, and its
/// temporaries wherever there is room, even where a message is yet to be written or is no longer read.
///
/// Every other micro-batch uses the stage block turned round, at the far end of the stage's memory. So the
/// next one's inputs and the last one's outputs lie just beyond it, and travel while the stage computes:
///
///     [ out | in | temporaries ][ in | out ]
///     [ out | in ][ temporaries | in | out ]
class StageBlockLayout {
 public:
  enum class Role : std::uint8_t { incoming, outgoing, temporary };

  /// It spends no search on waste that is `negligible`.
  explicit StageBlockLayout(Bytes negligible) : negligible_(negligible) {}

  /// `location` is filled in by `finish`.
  void add(Role role, const memory::Lifetime& lifetime, Location& location);

  void finish(int stage, std::int64_t micro_batch_count, ProgramBuilder& builder) &&;

 private:
  struct Entry {
    Role role = Role::temporary;
    memory::Lifetime lifetime;
    Location* location = nullptr;
  };

  /// By entry. Those with the `stacked` roles lie end to end from the start, in that order.
  memory::Placement place(std::initializer_list<Role> stacked) const;
  Bytes bytes_of(Role role) const;
  void settle(int stage, const Block::MessageArea& message_area, const memory::Placement& straight,
              const memory::Placement& turned, ProgramBuilder& builder) const;

  Bytes negligible_;
  std::vector<Entry> entries_;
};

}  // namespace troupe::pipeline
