// Holds Highway to AVX2 in a run that holds oneDNN to it. Highway reads no setting of its own.

#include <gtest/gtest.h>
#include <hwy/targets.h>
#include <oneapi/dnnl/dnnl.h>

#include <cstdlib>
#include <string_view>

#include "kernels/host/vectors.h"

namespace troupe {
namespace {

/// The better a target, the lower its bit.
constexpr std::int64_t beyond_avx2 = HWY_AVX2 - 1;

/// Two vectors of eight floats.
constexpr std::int64_t avx2_tile_columns = 16;

bool is_held_to_avx2() {
  const char* limit = std::getenv("ONEDNN_MAX_CPU_ISA");
  return limit != nullptr && std::string_view{limit} == "AVX2";
}

class InstructionSetLimit : public testing::Environment {
 public:
  void SetUp() override {
    if (!is_held_to_avx2()) return;
    if ((hwy::SupportedTargets() & beyond_avx2) == 0 && !__builtin_cpu_supports("avxvnni")) {
      GTEST_SKIP() << "the processor has nothing beyond AVX2, so the plain run is this one";
    }
    hwy::DisableTargets(beyond_avx2);
    ASSERT_LE(kernels::host::best_vectors().tile_columns, avx2_tile_columns) << "Highway ignores the limit";
    ASSERT_EQ(dnnl_get_effective_cpu_isa() & ~dnnl_cpu_isa_avx2, 0) << "oneDNN ignores the limit";
  }
};

const testing::Environment* const limit = testing::AddGlobalTestEnvironment(new InstructionSetLimit);

}  // namespace
}  // namespace troupe
