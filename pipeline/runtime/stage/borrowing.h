#pragma once

#include <vector>

#include "links/link.h"
#include "pipeline/runtime/device/command.h"

// A host stage reads a large input where its caller keeps it. The transfer still takes place, and copies the
// rest.
namespace troupe::pipeline {

struct BorrowedInput {
  const Transfer::Piece* piece = nullptr;
  std::byte* data = nullptr;
};

/// For a task's command.
std::vector<BorrowedInput> borrowed_inputs(const Command& command);

/// For the message that receives a command's inputs. The command outlives it.
void copy_only_unborrowed(const Command& command, links::Message& message);

}  // namespace troupe::pipeline
