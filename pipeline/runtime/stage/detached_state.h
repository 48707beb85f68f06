#pragma once

#include <map>
#include <set>

#include "memory/backend.h"
#include "pipeline/compile/layout/program.h"
#include "pipeline/runtime/stage/packings.h"

namespace troupe::links {
class Exchange;
}

namespace troupe::pipeline {

/// A stage's weights and optimizer state between two plans, when no actor owns them.
struct DetachedState {
  struct Piece {
    Bytes size;
    memory::Allocation memory;
    Packing packing;  ///< It lasts while the piece stays in this process's host memory.
  };

  int stage = 0;
  std::map<StateKey, Piece> pieces;
};

/// As much of that as other ranks need to know.
struct StateSizes {
  int stage = 0;
  std::map<StateKey, Bytes> sizes;
};

/// Replaces the detached state of `before`'s stages with what `after`'s need of it for `state`, in the order
/// of the stages. Nothing else may be using the devices. Returns the bytes that changed device.
/// The number of pages may change, and only the first `used_pages` keep their contents.
///
/// With an exchange, every rank makes the same call, and has the memory of its own stages' detached state
/// alone.
Bytes migrate(std::vector<DetachedState>& detached, const Plan& before, const Plan& after,
              const std::set<StateTensor>& state, std::int64_t used_pages, links::Exchange* exchange);

}  // namespace troupe::pipeline
