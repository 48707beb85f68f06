// Which calls the vendor libraries get, and how much workspace is planned for them.
#include <cmath>

#include "cuda/calls/common.h"
#include "cuda/calls/comparison.h"
#include "cuda/expectations.h"
#include "kernels/cuda/library.h"
#include "kernels/cuda/library_calls/attention.h"
#include "kernels/cuda/library_calls/query_blocks.h"

namespace troupe::gpu_tests {
namespace {

using kernels::Dispatch;
using Masking = AttentionShape::Masking;

struct Dispatcher : Bench {
  Dispatcher() : Bench(0) {}

  Dispatch dispatch_of(const kernels::Call& call) const { return library->prepare(call)->dispatch(); }

  std::unique_ptr<kernels::Library> library = kernels::open_library(*backend, *stream);
};

TEST(CommonCalls, AllHaveLibraryCallsThatKeepTheLibrariesRules) {
  const Gpus gpus;
  const Dispatcher gpu;
  for (const auto kind : {common_attention, common_convolutions, common_products}) {
    for (const auto& [name, call] : kind()) EXPECT_EQ(gpu.dispatch_of(call), Dispatch::vendor) << name;
  }
}

TEST(CommonCalls, AreComparedWithThePlainKernelsWhoeverTakesThem) {
  using enum kernels::Convolution::Pass;
  const AttentionShape masked{{4, 2, 8}, 2, 9, 11, Masking::values};
  const ConvolutionShape layer{3, 4, 6, 3, 2};
  for (const bool libraries_decline : {false, true}) {
    const Gpus gpus{{.libraries_decline = libraries_decline}};
    Dispatcher gpu;
    for (const kernels::Call& call :
         {masked.serving(), masked.training(), masked.gradient(),
          AttentionShape{{2, 1, 8}, 1, 1, 19}.serving(), layer.call(forward, 2, ElementType::float16),
          layer.call(weight_gradient, 2, ElementType::float32)}) {
      const auto [dispatch, error] = compare_with_plain(call, *gpu.backend, *gpu.stream, *gpu.library);
      EXPECT_EQ(dispatch, libraries_decline ? Dispatch::plain : Dispatch::vendor);
      EXPECT_LE(error, tolerance_of(call));
    }
  }
}

/// A library with another way to attend.
struct OtherAttention final : kernels::Library {
  using Prepare = std::function<std::unique_ptr<kernels::Kernel>(const kernels::Call&)>;

  OtherAttention(kernels::Library& usual, Prepare own) : rest(usual), prepare_attention(std::move(own)) {}

  std::unique_ptr<kernels::Kernel> prepare(const kernels::Call& call) override {
    return attention_of(call) != nullptr ? prepare_attention(call) : rest.prepare(call);
  }

  kernels::Library& rest;
  Prepare prepare_attention;
};

TEST(CommonCalls, TheComparisonShowsAWrongScale) {
  const Gpus gpus;
  Dispatcher gpu;
  OtherAttention wrong{*gpu.library, [&](kernels::Call call) {
                         std::get<kernels::Attention>(call.primitive).scale *= 1.1;
                         return gpu.library->prepare(call);
                       }};
  const kernels::Call call = AttentionShape{{2, 2, 16}, 1, 20, 20}.serving();
  EXPECT_GT(compare_with_plain(call, *gpu.backend, *gpu.stream, wrong).error, tolerance_of(call));
}

/// Brings its own workspace, since that of the call is planned for whole blocks.
struct BlockedAttention final : kernels::Kernel {
  BlockedAttention(const kernels::cuda::QueryBlocks& blocks, Dispatcher& gpu)
      : sequence(blocks.room), workspace(gpu.allocate(blocks.workspace().count()).data()) {
    for (const kernels::Part& part : blocks.parts) sequence.append(gpu.library->prepare(part.call), part);
  }

  void launch(const kernels::Arguments& arguments) const override {
    sequence.launch({arguments.inputs, arguments.output, workspace});
  }

  kernels::Sequence sequence;
  std::byte* workspace;
};

TEST(GpuAttention, BlocksOfQueriesGiveWhatTheWholeDoes) {
  for (const Masking masking : {Masking::values, Masking::padding}) {
    const Gpus gpus;
    Dispatcher gpu;
    OtherAttention blocked{*gpu.library, [&](const kernels::Call& call) {
                             return std::make_unique<BlockedAttention>(
                                 kernels::cuda::QueryBlocks::of(call, 1_KiB).value(), gpu);
                           }};
    const AttentionShape shape{{2, 1, 8}, 2, 259, 5, masking, ElementType::float16};
    for (const kernels::Call& call : {shape.serving(), shape.gradient()})
      EXPECT_LE(compare_with_plain(call, *gpu.backend, *gpu.stream, blocked).error, tolerance_of(call));
    EXPECT_EQ(gpus.count(cuda_double::Call::attention), 9);  // Three blocks, twice forwards and once back.
  }
}

TEST(GpuAttention, WorkspaceGrowsLinearlyWithTheLength) {
  for (const ElementType element : {ElementType::bfloat16, ElementType::float32}) {
    for (const Masking masking : {Masking::none, Masking::causal, Masking::values, Masking::padding}) {
      for (const auto form :
           {&AttentionShape::serving, &AttentionShape::training, &AttentionShape::gradient}) {
        const auto workspace = [&](std::int64_t length) {
          return kernels::cuda::workspace_bytes(
              (AttentionShape{llama_heads, 1, length, length, masking, element}.*form)());
        };
        for (const std::int64_t length : {16384, 32767})
          EXPECT_LE(workspace(2 * length), workspace(length) * 2);
        EXPECT_LT(workspace(32768), 3_GiB);
      }
    }
  }
}

TEST(GpuAttention, AGradientIsDeterministicWhileItsScoresAreFew) {
  const auto is_deterministic = [](const AttentionShape& shape) {
    return kernels::cuda::FusedAttention{kernels::cuda::attention_library_call(shape.gradient())->core.call}
        .is_deterministic;
  };
  EXPECT_TRUE(is_deterministic({gpt2_heads, 8, 1024, 1024}));
  EXPECT_TRUE(is_deterministic({llama_heads, 1, 2048, 2048}));
  EXPECT_FALSE(is_deterministic({llama_heads, 1, 8192, 8192}));
}

TEST(GpuAttention, CudnnGetsNoGradientWhoseQueriesSeeHalfATileOfPadding) {
  const Gpus gpus;
  const Dispatcher gpu;
  const auto dispatch_of = [&](std::int64_t queries, std::int64_t keys, Masking masking) {
    kernels::Call call = AttentionShape{{1, 1, 8}, 1, queries, keys, masking}.gradient();
    auto& diagonal = std::get<kernels::AttentionGradient>(call.primitive).attention.diagonal;
    if (diagonal < 0 && masking == Masking::causal) diagonal = 0;
    return gpu.dispatch_of(call);
  };
  for (const std::int64_t keys : {64, 192}) {
    EXPECT_EQ(dispatch_of(keys, keys, Masking::none), Dispatch::plain);
    EXPECT_EQ(dispatch_of(keys, keys, Masking::padding), Dispatch::plain);
    EXPECT_EQ(dispatch_of(keys + 1, keys, Masking::causal), Dispatch::plain);
    EXPECT_EQ(dispatch_of(keys, keys, Masking::causal), Dispatch::vendor);
    EXPECT_EQ(dispatch_of(5, keys, Masking::causal), Dispatch::vendor);
    EXPECT_EQ(dispatch_of(keys, keys + 1, Masking::none), Dispatch::vendor);
  }
}

TEST(GpuAttention, ASingleQueryDropsACausalMaskThatHidesNothing) {
  const auto library_call =
      kernels::cuda::attention_library_call(AttentionShape{llama_heads, 1, 1, 4096}.serving());
  EXPECT_FALSE(kernels::cuda::FusedAttention{library_call->core.call}.causal);
}

TEST(GpuProducts, GetTheWorkspaceThatNvidiaAdvises) {
  for (const auto& [name, call] : common_products()) {
    const bool is_small = call.output.shape[0] == 1 && element_count(call.inputs[1].shape) < 8'000'000;
    EXPECT_GE(kernels::cuda::product_library_call(call, true)->library_workspace, is_small ? 4_MiB : 32_MiB)
        << name;
  }
}

}  // namespace
}  // namespace troupe::gpu_tests
