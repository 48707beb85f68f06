#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "troupe/bytes.h"

namespace troupe::memory {

/// A block of memory that is needed from time `first` to time `last`, both included.
struct Lifetime {
  Bytes size;
  std::int64_t first = 0;
  std::int64_t last = 0;
};

struct Placement {
  std::vector<Bytes> offsets;  ///< One for each block, in their order. All are aligned.
  Bytes total;                 ///< The size of a buffer that holds them all.
  Bytes live_max;              ///< The most aligned bytes live at once, which no placement can beat.
};

/// How long to look for a better layout than a poor one. A thorough search never gives a larger one.
enum class Search : std::uint8_t { quick, thorough };

/// Lays blocks out in one buffer, so that those whose lifetimes overlap share no byte. The same blocks always
/// get the same offsets. The first `stacked_count` lie end to end from the start, whatever their lifetimes.
/// It spends no search on waste that is `negligible`.
Placement place(std::span<const Lifetime> lifetimes, std::size_t stacked_count = 0,
                Search search = Search::quick, Bytes negligible = {});

}  // namespace troupe::memory
