#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels/kernel.h"

// The calls of well-known models at their real sizes, all of which cuBLASLt or cuDNN should take.
namespace troupe::gpu_tests {

struct NamedCall {
  std::string name;
  kernels::Call call;
};

struct Heads {
  std::int64_t count = 1;
  std::int64_t key_count = 1;
  std::int64_t size = 64;
};

inline constexpr Heads gpt2_heads{12, 12, 64};
inline constexpr Heads llama_heads{32, 8, 128};

struct AttentionShape {
  enum class Masking : std::uint8_t {
    none,
    causal,   ///< Through the bottom right corner, which for equal lengths is the top left too.
    values,   ///< In float32, for each row and query.
    padding,  ///< Likewise, but the same for all queries.
  };

  kernels::Call serving() const;
  kernels::Call training() const;
  kernels::Call gradient() const;

  Heads heads;
  std::int64_t batch = 1;
  std::int64_t queries = 1;
  std::int64_t keys = 1;
  Masking masking = Masking::causal;
  ElementType element = ElementType::bfloat16;
};

/// A square convolution that keeps the image's size, but for its stride.
struct ConvolutionShape {
  kernels::Call call(kernels::Convolution::Pass pass, std::int64_t batch, ElementType element) const;

  std::int64_t channels = 1;
  std::int64_t features = 1;
  std::int64_t side = 1;
  std::int64_t window = 1;
  std::int64_t stride = 1;
};

inline constexpr ConvolutionShape vgg_layer{64, 64, 224, 3};

/// GPT-2 and Llama 3 8B: training, prompts, single queries and long sequences.
std::vector<NamedCall> common_attention();

/// Every layer of ResNet-50, and VGG's largest: for training in bf16, TF32 and float32, and for one image.
std::vector<NamedCall> common_convolutions();

/// The linear layers of GPT-2 and Llama 3 8B, with both gradients, and for a single token.
std::vector<NamedCall> common_products();

}  // namespace troupe::gpu_tests
