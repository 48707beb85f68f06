#pragma once

#include "kernels/kernel.h"

namespace troupe::gpu_tests {

struct Comparison {
  kernels::Dispatch dispatch = kernels::Dispatch::no_choice;
  double error =
      0;  ///< The norm of the difference over that of the plain result, for the worst of its tensors.
};

/// Runs a product, a convolution or an attention on random numbers, by the library's kernel and by the plain
/// one. All of it happens on the GPU, since the host would take minutes at a real size. An attention's
/// gradient gets its record from the same path as itself, which checks the statistics too.
Comparison compare_with_plain(const kernels::Call& call, memory::Backend& backend, memory::Stream& stream,
                              kernels::Library& library);

/// What rounding can explain of that error.
double tolerance_of(const kernels::Call& call);

}  // namespace troupe::gpu_tests
