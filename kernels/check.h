#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "memory/backend.h"

namespace troupe::kernels {

struct CheckOutcome {
  std::string name;     ///< The primitive, then what is special about the case.
  std::string failure;  ///< Empty if the case passed.
};

/// Runs a seeded list of calls on an active device, and compares each with the portable kernels on the host.
/// The list covers every primitive and element type, odd strides, empty tensors, outputs that are an input's
/// memory, and indices out of range. A case also fails if it writes outside its output and workspace, or
/// gives other bits at other addresses.
std::vector<CheckOutcome> check_kernels(memory::Backend& backend, std::uint64_t seed = 1);

}  // namespace troupe::kernels
