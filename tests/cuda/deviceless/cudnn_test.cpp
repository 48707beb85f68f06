// troupe's own graphs, planned and compiled by the real cuDNN for an H100 that is not there. Nothing runs.
#include <gmock/gmock.h>

#include <atomic>

#include "cuda/calls/common.h"
#include "cuda/deviceless/driver.h"
#include "kernels/check/cases.h"
#include "kernels/cuda/frontend/planner.h"
#include "kernels/cuda/library.h"
#include "kernels/cuda/library_calls/attention.h"
#include "kernels/cuda/library_calls/convolution.h"
#include "kernels/cuda/library_calls/query_blocks.h"

// cuDNN does not say when it compiles, but its compiler allocates far more often than all the rest.
static constinit std::atomic<std::int64_t> allocation_count = 0;

extern "C" void* __libc_malloc(std::size_t size);

extern "C" void* malloc(
    std::size_t size) noexcept {  // NOLINT(readability-inconsistent-declaration-parameter-name)
  allocation_count.fetch_add(1, std::memory_order_relaxed);
  return __libc_malloc(size);
}

namespace troupe::gpu_tests {
namespace {

using namespace kernels::cuda;
using kernels::Call;

CudnnPlanner planner_for_h100() {
  constexpr std::string_view properties = R"({
    "deviceName": "NVIDIA H100 80GB HBM3", "deviceVer": 900, "driverVer": 13000, "cudaDeviceId": 0,
    "pciDeviceId": 0, "isTccDriver": 0, "supportCoopLaunch": 1, "multiProcessorCount": 132, "warpSize": 32,
    "maxCtasPerSM": 32, "maxThreadsPerSM": 2048, "maxThreadsPerBlock": 1024, "maxBlockSize": [1024, 1024, 64],
    "maxGridSize": [2147483647, 65535, 65535], "maxRegistersPerSM": 65536, "regsPerBlock": 65536,
    "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448,
    "reservedSharedMemoryPerBlock": 1024, "l2CacheSize": 52428800, "totalGlobalMem": 85029158912,
    "smClockRateKHz": 1980000, "memClockRateKHz": 2619000})";
  return {properties, 90};
}

/// The workspace that cuDNN's first choice needs must be there, or else it would settle for a slower plan.
void expect_first_choice_to_fit(CudnnPlanner& planner, const Call& call,
                                std::optional<LibraryCall> library_call) {
  ASSERT_TRUE(library_call);
  EXPECT_LE(library_call->workspace, workspace_bytes(call));
  const Bytes planned = std::exchange(library_call->library_workspace, 1024_GiB);
  const CudnnPlan plan = planner.plan(*library_call);
  ASSERT_TRUE(plan.graph) << plan.objection;
  EXPECT_LE(plan.workspace.count(), planned.count());
}

TEST(DevicelessCudnn, TakesCommonAttentionWithinThePlannedWorkspace) {
  CudnnPlanner planner = planner_for_h100();
  for (auto [name, call] : common_attention()) {
    SCOPED_TRACE(name);
    if (const std::optional<QueryBlocks> blocks = QueryBlocks::of(call)) {
      const auto is_attention = [](const kernels::Part& part) { return attention_of(part.call) != nullptr; };
      call = std::ranges::find_if(blocks->parts, is_attention)->call;
    }
    expect_first_choice_to_fit(planner, call, attention_library_call(call));
  }
}

TEST(DevicelessCudnn, TakesCommonConvolutionsWithinThePlannedWorkspace) {
  CudnnPlanner planner = planner_for_h100();
  for (const auto& [name, call] : common_convolutions()) {
    SCOPED_TRACE(name);
    expect_first_choice_to_fit(planner, call, convolution_library_call(call));
  }
}

TEST(DevicelessCudnn, TakesTheConvolutionsOfTheKernelCheck) {
  CudnnPlanner planner = planner_for_h100();
  int count = 0;
  for (const kernels::check::Case& given : kernels::check::make_cases(1)) {
    if (!std::holds_alternative<kernels::Convolution>(given.call.primitive)) continue;
    const std::optional<LibraryCall> library_call = convolution_library_call(given.call);
    if (!library_call) continue;
    const CudnnPlan plan = planner.plan(*library_call);
    EXPECT_TRUE(plan.graph) << given.name << ": " << plan.objection;
    ++count;
  }
  EXPECT_GT(count, 100);
}

TEST(DevicelessCudnn, NeverExceedsASmallWorkspace) {
  CudnnPlanner planner = planner_for_h100();
  LibraryCall single_query = *attention_library_call(AttentionShape{llama_heads, 1, 1, 4096}.serving());
  LibraryCall gradient = *attention_library_call(AttentionShape{gpt2_heads, 8, 1024, 1024}.gradient());
  EXPECT_GT(planner.plan(single_query).workspace, 64_KiB);
  single_query.library_workspace = gradient.library_workspace = 64_KiB;
  EXPECT_LE(planner.plan(single_query).workspace, 64_KiB);
  const CudnnPlan declined = planner.plan(gradient);
  EXPECT_FALSE(declined.graph);
  EXPECT_NE(declined.objection, "");
}

std::size_t code_for(CudnnPlanner& planner, const AttentionShape& shape) {
  take_loaded_code();
  const CudnnPlan plan = planner.plan(*attention_library_call(shape.serving()));
  EXPECT_TRUE(plan.graph) << plan.objection;
  return take_loaded_code();
}

TEST(DevicelessCudnn, ANewLengthIsNotCompiledAgain) {
  CudnnPlanner planner = planner_for_h100();
  for (const bool is_prompt : {true, false}) {
    const auto shape = [&](std::int64_t keys) {
      return AttentionShape{gpt2_heads, 1, is_prompt ? keys : 1, keys};
    };
    allocation_count = 0;
    const std::size_t code = code_for(planner, shape(601));
    const std::int64_t for_compiling = allocation_count.exchange(0);
    for (std::int64_t keys = 602; keys < 605; ++keys) EXPECT_EQ(code_for(planner, shape(keys)), code);
    EXPECT_LT(allocation_count, for_compiling / 2);
  }
}

// A cache that all of these shared would give most of them the first one's kernel.
TEST(DevicelessCudnn, ACachedKernelIsTheOneThatWouldBeCompiled) {
  CudnnPlanner shared = planner_for_h100();
  for (const AttentionShape& shape : {AttentionShape{gpt2_heads, 1, 1024, 1024},
                                      {gpt2_heads, 1, 100, 100},
                                      {gpt2_heads, 1, 1001, 1001},
                                      {llama_heads, 1, 1024, 1024},
                                      {gpt2_heads, 1, 1, 1016},
                                      {gpt2_heads, 1, 1, 1428},
                                      {gpt2_heads, 64, 1, 1428}}) {
    CudnnPlanner fresh = planner_for_h100();
    const std::size_t code = code_for(fresh, shape);
    EXPECT_NE(code, 0);
    EXPECT_EQ(code_for(shared, shape), code) << shape.queries << " queries and " << shape.keys << " keys";
  }
}

}  // namespace
}  // namespace troupe::gpu_tests
