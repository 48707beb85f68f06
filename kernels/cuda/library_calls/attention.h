#pragma once

#include <map>

#include "kernels/attention.h"
#include "kernels/cuda/library_calls/library_call.h"

namespace troupe::kernels::cuda {

/// How many queries or keys cuDNN's kernels take at once, at most.
inline constexpr std::int64_t attention_tile = 128;

/// Whether an Attention or its gradient has a library call: 16 bits, and heads, masks and lengths that cuDNN
/// gets right.
bool suits_cudnn(const Call& call);

/// The core's inputs have rows that are dense and aligned. In place of a mask it has what AttentionBias
/// gives: for a gradient the statistics, and then the bias.
std::optional<LibraryCall> attention_library_call(const Call& call);

/// As [batch, heads, queries, 1].
Piece statistics_in(Place record, const AttentionSizes& sizes);

/// Of the queries, keys or values, in the output of an AttentionGradient.
Piece gradient_in(Place gradients, const AttentionSizes& sizes, std::size_t input);

/// The core of that library call, as cuDNN sees it.
struct FusedAttention {
  enum class Role : std::uint8_t {
    queries = 1,
    keys,
    values,
    bias,
    result,
    statistics,
    result_gradient,
    queries_gradient,
    keys_gradient,
    values_gradient,
  };

  /// The corner of the score matrix through which a causal mask's diagonal runs.
  enum class Corner : std::uint8_t { top_left, bottom_right };

  explicit FusedAttention(const Call& core);

  bool is_gradient() const { return tensors.contains(Role::result_gradient); }

  std::map<Role, Piece> tensors;  ///< Each is [batch, heads, positions, size].
  double scale = 1;
  std::optional<Corner> causal;
  bool is_deterministic = false;  ///< A gradient sums in a fixed order.
};

}  // namespace troupe::kernels::cuda
