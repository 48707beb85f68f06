#pragma once

#include "graph/builder.h"

// Weights that stay quantised on their device, and become numbers only where they are read.
namespace troupe::graph {

/// Which codes share a scale and a zero point: `size` neighbours along `axis`.
struct Blocks {
  std::int64_t axis = 0;
  std::int64_t size = 1;
  bool allows_int8_factor = false;  ///< A product may round its other factor to int8, in the same blocks.
};

/// (codes - zero_point) * scale, as the scale's type. The codes are int8 or uint8, and have an axis at least.
/// The scale and the zero point broadcast to their shape with a block for each place along the blocks' axis.
Value dequantize(Value codes, Value scale, Value zero_point, Blocks blocks = {});

/// The first `columns` codes in each row of `bytes`, which hold `packing` each. `dequantize` reads them where
/// they lie.
Value unpack_codes(Value bytes, int packing, std::int64_t columns);

/// Whether `x` is a parameter or a literal, but for a few views, casts and dequantisations.
bool is_stored(Value x);

/// Has products read quantised weights as they are packed, wherever a kernel can. Only if it
/// `honours_rounding` may they round their other factor.
Graph multiply_packed(Graph graph, bool honours_rounding);

/// Has each reader of dequantised weights make its own, just before it runs: a product makes a panel of
/// columns at a time, and a gather only what it picks.
Graph dequantize_at_readers(Graph graph);

}  // namespace troupe::graph
