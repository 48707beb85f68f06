// Stands in for libcuda.so.1, so that cuDNN can load the kernels that it compiles. It runs none. The
// functions take what cuda.h says, of which they name only what they use.
#include "cuda/deviceless/driver.h"

#include <elf.h>

#include <algorithm>
#include <functional>
#include <string_view>
#include <utility>

namespace {

constexpr int success = 0;
constexpr int no_device = 100;

std::size_t loaded_code = 0;

}  // namespace

std::size_t troupe::gpu_tests::take_loaded_code() { return std::exchange(loaded_code, 0); }

extern "C" {

int cuDeviceGetCount(int* count) {
  *count = 1;
  return success;
}

int cuLibraryLoadData(void** library, const Elf64_Ehdr* image) {
  const std::size_t size = std::max(image->e_shoff + std::size_t{image->e_shnum} * image->e_shentsize,
                                    image->e_phoff + std::size_t{image->e_phnum} * image->e_phentsize);
  loaded_code = std::hash<std::string_view>{}({reinterpret_cast<const char*>(image), size});
  *library = &loaded_code;
  return success;
}

int cuLibraryGetKernel(void** kernel, void* library) {
  *kernel = library;
  return success;
}

int cuLibraryUnload() { return success; }

int cuGetErrorString(int /*error*/, const char** text) {
  *text = "the stand-in driver has no device";
  return success;
}

int cuGetErrorName(int error, const char** text) { return cuGetErrorString(error, text); }

// cuDNN looks these up before it compiles, and the CUDA runtime gives up at the first.
#define TROUPE_NO_DEVICE(name) \
  int name() { return no_device; }
TROUPE_NO_DEVICE(cuInit)
TROUPE_NO_DEVICE(cuCtxGetCurrent)
TROUPE_NO_DEVICE(cuCtxGetLimit)
TROUPE_NO_DEVICE(cuCtxPopCurrent)
TROUPE_NO_DEVICE(cuCtxPushCurrent)
TROUPE_NO_DEVICE(cuDeviceGet)
TROUPE_NO_DEVICE(cuDriverGetVersion)
TROUPE_NO_DEVICE(cuKernelGetAttribute)
TROUPE_NO_DEVICE(cuKernelSetAttribute)
TROUPE_NO_DEVICE(cuLaunchCooperativeKernel)
TROUPE_NO_DEVICE(cuLaunchKernel)
TROUPE_NO_DEVICE(cuLaunchKernelEx)
TROUPE_NO_DEVICE(cuLibraryLoadFromFile)
TROUPE_NO_DEVICE(cuLinkAddData)
TROUPE_NO_DEVICE(cuLinkComplete)
TROUPE_NO_DEVICE(cuLinkCreate)
TROUPE_NO_DEVICE(cuLinkDestroy)
TROUPE_NO_DEVICE(cuOccupancyMaxPotentialClusterSize)
TROUPE_NO_DEVICE(cuStreamGetCtx)

}  // extern "C"
