#pragma once

#include "graph/onnx/call.h"

// What ONNX's attention operators and ONNX Runtime's share.
namespace troupe::graph::importer {

/// From [batch, sequence, heads * size] to [batch, heads, sequence, size], and back.
Value split_heads(Value x, std::int64_t heads);
Value merge_heads(Value x);

/// Multiplies each group of the left's heads by the one head of the right that they share.
Value grouped_product(Value left, Value right);

/// Turns the first `half` pairs in each head of `x`. The tables are [.., sequence, half].
Value rotate_pairs(Value x, Value cosines, Value sines, std::int64_t half, bool interleaved);

}  // namespace troupe::graph::importer
