#pragma once

// Marks code that is written once, for host loops and GPU kernels alike.
#ifdef __CUDACC__
#define TROUPE_HOST_DEVICE __host__ __device__
#else
#define TROUPE_HOST_DEVICE
#endif
