// Runs the calls of well-known models on cuda:0. Each must be taken by cuBLASLt or cuDNN, and agree with the
// plain kernel.
#include <cstdio>
#include <map>

#include "cuda/bench.h"
#include "cuda/calls/common.h"
#include "cuda/calls/comparison.h"

int main(int count, char** arguments) try {
  using namespace troupe;
  using namespace troupe::gpu_tests;
  const std::map<std::string, std::vector<NamedCall> (*)()> kinds{
      {"attention", common_attention}, {"convolutions", common_convolutions}, {"products", common_products}};
  if (count != 2 || !kinds.contains(arguments[1]))
    refuse("usage: gpu_calls_check attention|convolutions|products");
  const Bench bench{0};
  const std::unique_ptr<kernels::Library> library = kernels::open_library(*bench.backend, *bench.stream);
  bool passed = true;
  for (const auto& [name, call] : kinds.at(arguments[1])()) {
    // First, so that a crash or a hang has a name.
    fmt::print("{}: ", name);
    std::fflush(stdout);
    const auto [dispatch, error] = compare_with_plain(call, *bench.backend, *bench.stream, *library);
    const bool is_taken = dispatch == kernels::Dispatch::vendor;
    const bool is_close = error <= tolerance_of(call);
    fmt::print("{} by {:.1e}{}\n", is_close ? "agrees, off" : "FAILED, off", error,
               is_taken ? "" : "; FAILED, it fell to the plain kernel");
    passed &= is_taken && is_close;
  }
  return passed ? 0 : 1;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
