#pragma once

#include <cstddef>
#include <vector>

#include "kernels/kernel.h"

// A product or a convolution may end in an epilogue: a convolution's addend, and then an activation. Kernels
// that cannot fuse it run it afterwards, as elementwise calls.
namespace troupe::kernels {

/// Which input of a forward convolution is its addend.
inline constexpr std::size_t convolution_addend = 3;

/// The calls that finish `call`, in order. Each works in place: its first input is the output, and its
/// second, if it has one, is the input `convolution_addend`.
std::vector<Call> epilogue_of(const Call& call);

Call without_epilogue(Call call);

}  // namespace troupe::kernels
