#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "base/errors.h"

namespace troupe {

/// Copies `from` to the start of `to`. GCC 12's std::ranges::copy would take constant bytes one at a time.
inline void copy_bytes(std::span<const std::byte> from, std::span<std::byte> to) {
  ensure(from.size() <= to.size(), "copied bytes fit their destination");
  std::copy(from.begin(), from.end(), to.begin());
}

}  // namespace troupe
