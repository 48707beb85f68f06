#include "base/errors.h"
#include "links/cuda/clique.h"
#include "memory/cuda/gpus.h"

namespace troupe::links::cuda {

std::unique_ptr<Clique> make_clique(const std::vector<Clique::Route>& /*routes*/,
                                    const std::shared_ptr<Exchange>& /*exchange*/) {
  refuse("{}", memory::cuda::count_gpus().reason);
}

}  // namespace troupe::links::cuda
