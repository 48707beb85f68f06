#pragma once

#include <vector>

#include "memory/placement.h"
#include "pipeline/compile/layout/program.h"
#include "pipeline/schedule/costs.h"

namespace troupe::pipeline {

/// One run of a program.
struct Part {
  SharedProgram program;
  std::int64_t micro_batch = 0;
  std::vector<Bytes> offsets;  ///< Of each block, in its device's arena.
  bool is_turned = false;      ///< Whether its stage blocks are.

  std::size_t offset_in_block(const Location& location) const {
    return location.offset + (is_turned ? location.shift : 0);
  }

  std::size_t offset_in_arena(const Location& location) const {
    return offsets[location.index].count() + offset_in_block(location);
  }
};

/// A task or a transfer of a program.
struct Item {
  enum class Kind : std::uint8_t { task, transfer };

  Kind kind = Kind::task;
  int index = 0;
};

/// A whole step as one sequence, which gives the right result if it is run from start to end. Each device
/// issues its own items in this order, so the earliest unfinished transfer can always finish.
struct GlobalOrder {
  struct Entry {
    int part = 0;
    Item item;
  };

  std::vector<Part> parts;  ///< The micro-batches, and then the update.
  std::vector<Entry> entries;
  std::vector<memory::Footprint> arenas;  ///< By device.
};

/// Hands each device's follower its share of a global order, in turn: tasks to `run`, and the pieces of
/// transfers to `send` and `receive`, each with its part.
void follow(auto& global_order, const Plan& plan, auto& followers) {
  for (const auto& [index, item] : global_order.entries) {
    auto& part = global_order.parts[index];
    if (item.kind == Item::Kind::task) {
      const Task& task = part.program->tasks[item.index];
      followers[plan.rank_of(task.stage)].run(part, task);
      continue;
    }
    const Transfer& transfer = part.program->transfers[item.index];
    for (const Transfer::Piece& piece : transfer.pieces) {
      if (transfer.from != caller) followers[plan.rank_of(transfer.from)].send(part, piece);
      if (transfer.to != caller) followers[plan.rank_of(transfer.to)].receive(part, piece);
    }
  }
}

/// Predicted seconds, and the bytes of activations, for one micro-batch of this program.
Costs costs_of(const Program& program, const Plan& plan);

/// Likewise, for each replica by the first of its micro-batches.
Costs costs_of(std::span<const SharedProgram> programs, const Plan& plan);

/// `schedule` has the plan's stages, and one of `programs` for each micro-batch. `update` may be null.
GlobalOrder make_global_order(const Plan& plan, const Schedule& schedule,
                              const std::vector<SharedProgram>& programs, const SharedProgram& update,
                              memory::Search search = memory::Search::quick);

}  // namespace troupe::pipeline
