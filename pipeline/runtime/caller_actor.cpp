#include "pipeline/runtime/caller_actor.h"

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

}  // namespace

void CallerActor::receive(Commands& commands) {
  device_messages::Issue issue;
  issue.works.reserve(commands.commands.size());
  for (Command& command : commands.commands) {
    Work& work = *issue.works.emplace_back(std::make_shared<Work>(std::move(command)));
    work.command.kind == Command::Kind::send ? feed(work) : collect(work);
  }
  device_.send(std::move(issue));
}

void CallerActor::feed(Work& work) const {
  const Transfer& transfer = work.command.transfer();
  links::Message message;
  message.pieces.reserve(transfer.pieces.size());
  work.payload.reserve(transfer.pieces.size());
  for (const Transfer::Piece& piece : transfer.pieces) {
    if (work.command.resident(piece) == nullptr)
      message.pieces.push_back(work.payload.emplace_back(fetch(work.command, piece)).bytes());
  }
  work.action = Work::Send{worker_map_.of_stage(transfer.to), std::move(message)};
}

void CallerActor::collect(Work& work) const {
  const Transfer& transfer = work.command.transfer();
  std::vector<const std::string*> names;
  for (const Transfer::Piece& piece : transfer.pieces) {
    if (work.command.resident(piece) == nullptr) names.push_back(&piece.name);
  }
  links::Message message{.sink_size = transfer.size()};
  message.pieces.resize(names.size());
  message.sink = [&command = work.command, names = std::move(names)](std::size_t piece,
                                                                     std::span<const std::byte> bytes) {
    Invocation& invocation = *command.batch->invocation;
    try {
      const std::lock_guard lock{invocation.output_mutex};
      if (!invocation.has_failed()) invocation.output(command.part->micro_batch, *names[piece], bytes);
    } catch (...) {
      invocation.fail(std::current_exception());
    }
  };
  work.action = Work::Receive{worker_map_.of_stage(transfer.from), std::move(message)};
}

}  // namespace troupe::pipeline
