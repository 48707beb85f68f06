#include "links/cuda/plugin/entry_points.h"

namespace troupe::links::cuda {

const EntryPoints troupe_cuda_entry_points{
    memory::cuda::count_gpus,     memory::cuda::describe_gpu,  memory::cuda::open_gpu,
    memory::cuda::native_handle,  memory::cuda::capture,       memory::cuda::copy_after,
    memory::cuda::copy_from_peer, kernels::cuda::open_library, make_clique};

}  // namespace troupe::links::cuda
