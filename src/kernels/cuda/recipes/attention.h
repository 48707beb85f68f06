#pragma once

#include <map>

#include "kernels/attention.h"
#include "kernels/cuda/recipes/recipe.h"

namespace troupe::kernels::cuda {

/// For an Attention or its gradient in 16 bits, with heads of a size that cuDNN takes. The core's inputs have
/// rows that are dense and aligned. In place of a mask it has what AttentionBias gives: for a gradient the
/// statistics, and then the bias.
std::optional<Recipe> attention_recipe(const Call& call);

/// As [batch, heads, queries, 1].
Piece statistics_in(Place record, const AttentionSizes& sizes);

/// The core of that recipe, as cuDNN sees it.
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
};

}  // namespace troupe::kernels::cuda
