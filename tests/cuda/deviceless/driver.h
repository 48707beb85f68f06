#pragma once

#include <cstddef>

namespace troupe::gpu_tests {

/// A hash of the code that cuDNN last gave the stand-in driver to load, or 0 if it has given none since the
/// last call.
std::size_t take_loaded_code();

}  // namespace troupe::gpu_tests
