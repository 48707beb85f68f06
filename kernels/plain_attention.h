#pragma once

#include <functional>
#include <limits>
#include <memory>

#include "kernels/kernel.h"

// The plain form of an Attention or its gradient, for any device: products and a softmax, each a call of its
// own, over score matrices in the workspace. A GPU thereby multiplies with cuBLASLt. Queries go by in turns,
// of as many as have their scores within `scores_max`, and at least one.
namespace troupe::kernels {

inline constexpr Bytes all_scores{std::numeric_limits<std::int64_t>::max()};

std::unique_ptr<Kernel> prepare_plain_attention(
    const Call& call, const std::function<std::unique_ptr<Kernel>(const Call& part)>& prepare,
    Bytes scores_max = all_scores);

Bytes plain_attention_workspace(const Call& call, const std::function<Bytes(const Call& part)>& workspace_of,
                                Bytes scores_max = all_scores);

}  // namespace troupe::kernels
