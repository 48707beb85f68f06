#pragma once

#include "actors/actor.h"
#include "pipeline/compile/layout/global_order.h"
#include "pipeline/runtime/device/invocation.h"
#include "trace/range.h"

namespace troupe::pipeline {

/// What the scheduler admits as one: a request's micro-batch, or a whole training step.
struct InFlightBatch {
  std::shared_ptr<Invocation> invocation;
  int fault_index =
      0;  ///< Where kernels report a bad index. No two batches under way on a stage have the same.
  actors::Completion completion;
};

/// A stage's task, or one end of a transfer.
struct Command {
  enum class Kind : std::uint8_t { run, send, receive };

  std::uint64_t ticket = 0;
  Kind kind = Kind::run;
  int index = 0;  ///< Of the task or transfer.
  std::shared_ptr<const Part> part;
  std::shared_ptr<const InFlightBatch> batch;

  const Task& task() const { return part->program->tasks[index]; }
  const Transfer& transfer() const { return part->program->transfers[index]; }

  /// The caller's memory for a piece of the transfer, if the piece stays on its GPU. See
  /// Invocation::resident_input.
  std::byte* resident(const Transfer::Piece& piece) const {
    if (transfer().from == caller) return batch->invocation->resident_input(part->micro_batch, piece.name);
    return transfer().to == caller ? batch->invocation->resident_output(part->micro_batch, piece.name)
                                   : nullptr;
  }

  const TraceLevel& trace_level() const { return batch->invocation->trace_context->trace_level; }
  trace::Label label() const;
};

/// An action is named as in schedule files: "2F0". In generation, P stands for a prompt and D for a decode,
/// and the micro-batches are counted from the start.
trace::Label label_of(const Program& program, Command::Kind kind, int index, std::int64_t micro_batch,
                      const TraceContext& trace_context);

struct Commands {
  std::vector<Command> commands;
};

}  // namespace troupe::pipeline
