#include "planner/workspaces.h"

#include <optional>

#include "base/elements.h"
#include "kernels/contracts.h"
#include "kernels/portable/scalars.h"

namespace troupe::pipeline {
namespace {
std::optional<std::uint64_t> workspace_seed;
}

OtherWorkspaces::OtherWorkspaces(std::uint64_t seed) { workspace_seed = seed; }
OtherWorkspaces::~OtherWorkspaces() { workspace_seed.reset(); }

// The linker puts the second in the place of kernels::workspace_bytes, and names the true one as the first.
Bytes true_workspace(const Device& device, const kernels::Call& call) __asm__("__real_" WORKSPACE_SYMBOL);
Bytes other_workspace(const Device& device, const kernels::Call& call) __asm__("__wrap_" WORKSPACE_SYMBOL);

/// From nothing to eight times the call's operands. It does not depend on this processor.
Bytes other_workspace(const Device& device, const kernels::Call& call) {
  using kernels::portable::scramble;
  if (!workspace_seed || !kernels::is_any_of<kernels::Convolution, kernels::MatMul>(call))
    return true_workspace(device, call);
  std::size_t operands = call.output.bytes().count();
  std::uint64_t hash = scramble(*workspace_seed ^ scramble(operands));
  for (const kernels::Operand& input : call.inputs) {
    operands += element_count(input.shape) * byte_width(input.element);
    hash = scramble(hash ^ operands);
  }
  return Bytes{(operands << (*workspace_seed % 4)) * (hash % 64) / 64};
}

}  // namespace troupe::pipeline
