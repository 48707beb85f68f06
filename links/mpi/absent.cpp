#include "base/errors.h"
#include "links/mpi/world.h"

namespace troupe::links::mpi {

std::unique_ptr<Transport> open_world() {
  refuse("this troupe was built without MPI, so it runs as one process only; install MPI and build it again");
}

}  // namespace troupe::links::mpi
