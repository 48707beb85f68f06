#pragma once

#include <memory>

#include "kernels/host/threads.h"
#include "kernels/kernel.h"
#include "kernels/portable/width.h"

namespace troupe::kernels::host {

/// The portable kernel, in plain loops. Its result does not depend on the threads.
std::unique_ptr<Kernel> prepare_loops(const Call& call, Threads threads,
                                      portable::Width width = portable::Width::narrow);

}  // namespace troupe::kernels::host
