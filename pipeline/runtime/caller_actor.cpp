#include "pipeline/runtime/caller_actor.h"

#include <ranges>

namespace troupe::pipeline {
namespace {

/// The stage waits for the transfer even if the invocation has failed, so there is always something to send.
Tensor fetch(const Command& command, const Transfer::Piece& piece) {
  Invocation& invocation = *command.batch->invocation;
  try {
    if (!invocation.has_failed()) {
      const std::lock_guard lock{invocation.input_mutex};
      Tensor tensor = invocation.input(command.part->micro_batch, piece.name);
      ensure(tensor.type().bytes() == piece.size, "an input has the size that was planned");
      return tensor;
    }
  } catch (...) {
    invocation.fail(std::current_exception());
  }
  Tensor zeros{{ElementType::uint8, {static_cast<std::int64_t>(piece.size.count())}}};
  std::ranges::fill(zeros.bytes(), std::byte{});
  return zeros;
}

auto pieces_on_host(const Command& command) {
  return command.transfer().pieces | std::views::filter([&command](const Transfer::Piece& piece) {
           return command.resident(piece) == nullptr;
         });
}

void feed(Work& work) {
  std::vector<std::span<std::byte>>& pieces = std::get<Work::Send>(work.action).message.pieces;
  pieces.clear();
  for (const Transfer::Piece& piece : pieces_on_host(work.command))
    pieces.push_back(work.payload.emplace_back(fetch(work.command, piece)).bytes());
}

}  // namespace

void CallerActor::receive(Commands& commands) {
  Works works = device_.work_cache().works_for(caller, std::move(commands.commands));
  for (const std::shared_ptr<Work>& work : works) {
    const bool is_prepared = std::exchange(work->is_reusable, true);
    if (work->command.kind == Command::Kind::send) {
      if (!is_prepared) work->action = Work::Send{worker_map_.of_stage(work->command.transfer().to)};
      feed(*work);
    } else if (!is_prepared) {
      collect(*work);
    }
  }
  device_.send(device_messages::Issue{std::move(works)});
}

void CallerActor::collect(Work& work) const {
  const Transfer& transfer = work.command.transfer();
  links::Message message{.sink_size = transfer.size()};
  message.pieces.resize(std::ranges::distance(pieces_on_host(work.command)));
  message.sink = [&command = work.command](std::size_t piece, std::span<const std::byte> bytes) {
    auto pieces = pieces_on_host(command);
    const std::string& name = std::ranges::next(pieces.begin(), static_cast<std::ptrdiff_t>(piece))->name;
    Invocation& invocation = *command.batch->invocation;
    try {
      const std::lock_guard lock{invocation.output_mutex};
      if (!invocation.has_failed()) invocation.output(command.part->micro_batch, name, bytes);
    } catch (...) {
      invocation.fail(std::current_exception());
    }
  };
  work.action = Work::Receive{worker_map_.of_stage(transfer.from), std::move(message)};
}

}  // namespace troupe::pipeline
