#pragma once

#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "kernels/kernel.h"
#include "pipeline/compile/flow/cost.h"
#include "pipeline/compile/flow/state.h"
#include "pipeline/compile/layout/plan.h"

namespace troupe::pipeline {

struct NodeNotes;

/// In place of a stage: whoever feeds the pipeline and takes its results.
inline constexpr int caller = -1;

/// In place of a number of micro-batches: requests keep coming.
inline constexpr std::int64_t endless = std::numeric_limits<std::int64_t>::max();

/// A byte of a Program's blocks or state.
struct Location {
  enum class Space : std::uint8_t { none, block, state };

  Space space = Space::none;
  int index = 0;
  std::size_t offset = 0;
  std::ptrdiff_t shift = 0;  ///< How far it moves if it is in a stage block that is turned round.

  Location operator+(std::size_t bytes) const { return {space, index, offset + bytes, shift}; }
};

/// Values of one micro-batch that come and go together, and so are placed as one.
struct Block {
  /// The bytes at one end of a stage block that hold messages; see stage_block.h.
  struct MessageArea {
    Bytes incoming;
    Bytes outgoing;
    Bytes beyond;  ///< What the micro-batches before and after need beside the stage block.

    Bytes total() const { return incoming + outgoing; }
  };

  int stage = 0;
  int source = 0;  ///< The stage that computes them, or the caller.
  memory::Use use = memory::Use::workspace;
  Bytes size;
  std::optional<MessageArea> message_area;  ///< If it is a stage block.
};

struct Instruction {
  kernels::Call call;
  std::vector<Location> inputs;
  Location output;
  Location workspace;
  graph::Origin origin = 0;
  Cost cost = cost_of(call);
  std::optional<int> probe;  ///< Its place in the notes, if its output is to be looked at.
};

/// What a stage launches in one go.
struct Task {
  int stage = 0;
  std::optional<Pass> pass;  ///< Absent for a part of the optimizer's update.
  std::vector<Instruction> instructions;
  Cost cost;

  /// Its temporaries. `literals` are copied to the start of it before the first instruction.
  int scratch = 0;
  std::vector<std::byte> literals;

  std::set<int> blocks_read;
  std::set<int> blocks_written;

  /// Its instructions are divided into ticks, between which one block's memory can pass to another.
  int tick_count = 1;
  std::map<int, std::pair<int, int>> ticks_of_block;  ///< The first and the last that use it.

  std::optional<int> feed;  ///< The transfer from the caller that it waits for.
  std::vector<int> sends;   ///< The transfers that wait for it.

  /// A device's last pass may be several tasks, each of which completes a bucket of gradients. They count
  /// down to 0. A task of the update runs once the passes have completed its bucket, beside those that
  /// remain.
  int bucket = 0;
};

/// One message from a stage to another, or to or from the caller.
struct Transfer {
  struct Piece {
    Location source;
    Location destination;
    Bytes size;
    std::string name;  ///< Of the input or output, if one end is the caller.
  };

  int from = 0;
  int to = 0;
  std::vector<Piece> pieces;

  /// The next transfer goes the other way, and follows it at once in the global order. The two devices are of
  /// one kind, and carry both at the same time.
  bool starts_swap = false;

  Bytes size() const;
};

/// The code for one shape of micro-batch under one plan, or for the update. Only the blocks' addresses are
/// still open.
struct Program {
  std::vector<Block> blocks;
  std::vector<StateTensor> state;
  std::vector<Task> tasks;
  std::vector<Transfer> transfers;
  std::shared_ptr<const NodeNotes> notes;  ///< Null unless nodes are traced or inspected.

  /// Places in `tasks`, by stage, in the order F, I, W.
  std::vector<std::vector<int>> tasks_of_stage;

  /// The tasks that do a pass. B is both I and W on a stage that has them.
  std::span<const int> tasks_of(int stage, Pass pass) const;

  /// What a task's instructions read or write of the state, and what is sent of it afterwards.
  std::vector<std::pair<Location, Bytes>> state_touched_by(const Task& task) const;

  /// Whether no pass may run on a stage while this is sent or received. A gradient is complete when it
  /// travels.
  bool holds_up_passes(const Location& location) const {
    return location.space == Location::Space::state &&
           state[location.index].key.kind != StateKey::Kind::gradient;
  }

  /// Of its replica, unless it is the update.
  int first_stage() const { return tasks.front().stage; }
  int last_stage() const { return tasks.back().stage; }

  /// Whether it runs code of the user's.
  bool calls_routines() const;

  /// Roughly what it and its prepared kernels take of the host's memory.
  Bytes host_bytes() const;
};

using SharedProgram = std::shared_ptr<const Program>;

/// Keeps a Program's tables consistent as it grows.
class ProgramBuilder {
 public:
  explicit ProgramBuilder(int stage_count) { program_.tasks_of_stage.resize(stage_count); }

  Location state(const StateTensor& tensor);
  Location add_block(const Block& block);

  /// Lengthens a block, and gives the aligned start of the new part.
  Location extend(int block, Bytes bytes);

  int add_task(int stage, std::optional<Pass> pass, int bucket = 0);
  Task& task(int index) { return program_.tasks[index]; }
  Transfer& latest_transfer() { return program_.transfers.back(); }

  /// A task's literals all come before anything else is put in its scratch.
  Location add_literal(int task, const Tensor& tensor);

  /// It goes into the task's latest tick.
  void add_instruction(int task, Instruction instruction);

  /// Adds to the message that goes to `to` after a task, or that the caller sends before it.
  void send(int task, int to, Transfer::Piece piece);
  void feed(int task, Transfer::Piece piece);

  SharedProgram finish(std::shared_ptr<const NodeNotes> notes = nullptr) && {
    program_.notes = std::move(notes);
    return std::make_shared<const Program>(std::move(program_));
  }

 private:
  Program program_;
  std::map<std::pair<int, StateKey>, int> state_indices_;
};

/// What each device holds: its arena, and its part of `state`.
std::vector<memory::Footprint> footprints_of(const std::set<StateTensor>& state,
                                             std::vector<memory::Footprint> arenas, const Plan& plan);

}  // namespace troupe::pipeline
