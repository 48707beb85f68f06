#pragma once

#include <cstddef>
#include <optional>

#include "kernels/kernel.h"

// What every device's kernels allow a plan to do with their calls.
namespace troupe::kernels {

template <class... Primitives>
bool is_any_of(const Call& call) {
  return (std::holds_alternative<Primitives>(call.primitive) || ...);
}

/// Whether the output may be the same memory as this input.
bool may_overwrite(const Call& call, std::size_t input);

/// The call as a link of a Chain that takes the running value at `position`, if it can be one.
std::optional<Chain::Link> as_link(const Call& call, std::size_t position);

}  // namespace troupe::kernels
