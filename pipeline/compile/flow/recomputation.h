#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "pipeline/compile/flow/dataflow.h"

namespace troupe::pipeline {

/// What a stage computes again in its backward pass, rather than keep. Each saves more memory, and takes
/// longer, than the one before.
enum class Recomputation : std::uint8_t {
  none,
  cheap,  ///< What follows from kept values with no matrix product, such as activations and norms.
  all,    ///< It keeps only its inputs.
};

inline constexpr std::array all_recomputations{Recomputation::none, Recomputation::cheap, Recomputation::all};

/// Throws Refusal for any other name.
Recomputation parse_recomputation(std::string_view name);
std::string_view to_string(Recomputation recomputation);

/// Marks the operations that `Recomputation::cheap` repeats. Each reads only what the backward pass keeps
/// anyway, or what another of them gives, so leaving out their outputs can only save memory.
Dataflow with_cheap_operations_marked(Dataflow flow);

}  // namespace troupe::pipeline
