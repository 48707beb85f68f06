#include "pipeline/runtime/stage/borrowing.h"

#include "base/copy_bytes.h"

namespace troupe::pipeline {
namespace {

/// A smaller one takes less time to copy than to ask for.
bool is_large(const Transfer::Piece& piece) { return piece.size >= 16_KiB; }

std::byte* borrow(const Command& command, const Transfer::Piece& piece) {
  if (!is_large(piece)) return nullptr;
  std::byte* data = command.batch->invocation->lasting_input(command.part->micro_batch, piece.name);
  return reinterpret_cast<std::uintptr_t>(data) % memory::alignment == 0 ? data : nullptr;
}

}  // namespace

std::vector<BorrowedInput> borrowed_inputs(const Command& command) {
  std::vector<BorrowedInput> borrowed;
  if (!command.task().pass) return borrowed;
  const Program& program = *command.part->program;
  const Task& forward = program.tasks[program.tasks_of_stage[command.task().stage].front()];
  if (!forward.feed) return borrowed;
  for (const Transfer::Piece& piece : program.transfers[*forward.feed].pieces) {
    if (std::byte* data = borrow(command, piece)) borrowed.push_back({&piece, data});
  }
  return borrowed;
}

void copy_only_unborrowed(const Command& command, links::Message& message) {
  if (std::ranges::none_of(command.transfer().pieces, is_large)) return;
  message.sink = [&command, places = message.pieces](std::size_t piece, std::span<const std::byte> bytes) {
    if (borrow(command, command.transfer().pieces[piece]) == nullptr) copy_bytes(bytes, places[piece]);
  };
}

}  // namespace troupe::pipeline
