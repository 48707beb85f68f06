#pragma once

#include <memory>

#include "links/transport.h"

namespace troupe::links::mpi {

/// A copy of MPI_COMM_WORLD. It starts MPI, and later ends it, unless the program has started it. Throws
/// Refusal if MPI cannot be used from the calling thread, or troupe was built without it.
std::unique_ptr<Transport> open_world();

}  // namespace troupe::links::mpi
