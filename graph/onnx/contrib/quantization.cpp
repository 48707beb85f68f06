// ONNX Runtime's operators on weights that are quantised in blocks.

#include "base/shapes.h"
#include "graph/onnx/contrib/contrib.h"
#include "graph/quantized.h"

namespace troupe::graph::importer {
namespace {

/// How many codes a byte holds.
int packing_of(const Call& call) { return static_cast<int>(8 / call.integer("bits", 4)); }

/// The zero point of unsigned codes that come without one.
Value middle_code(Value scales, int packing) { return scalar_like(scales, 1 << (8 / packing - 1)); }

Results matmul_n_bits(const Call& call) {
  refuse_inputs(call, {{4, "g_idx"}});
  const std::int64_t depth = checked_extent("K", call.integer("K"), 1);
  const std::int64_t columns = checked_extent("N", call.integer("N"), 1);
  const int packing = packing_of(call);
  const std::int64_t block = checked_extent("block_size", call.integer("block_size"), packing);
  if (block % packing != 0) refuse("a block of {} codes does not fill whole bytes", block);
  const std::int64_t blocks = divide_up(depth, block);

  const Value codes = unpack_codes(reshape(call[1], {columns, blocks * block / packing}), packing, depth);
  const Value scales = reshape(call[2], {columns, blocks});
  const std::optional<Value> given = call.optional(3);
  const Value zero_points =
      !given ? middle_code(scales, packing)
      : given->element() == ElementType::uint8
          ? unpack_codes(reshape(*given, {columns, divide_up<std::int64_t>(blocks, packing)}), packing,
                         blocks)
          : reshape(*given, scales.shape());
  constexpr std::int64_t int8_accuracy = 4;
  const Blocks along_depth{1, block, call.integer("accuracy_level", 0) == int8_accuracy};
  return matmul(call[0], swap_axes(dequantize(codes, scales, zero_points, along_depth), 0, 1),
                call.optional(5));
}

Results gather_block_quantized(const Call& call) {
  const Value scales = call[2];
  // Types such as int4 come unpacked, and their zero point is 0. uint8 holds `bits` for each code.
  const bool is_bytes = !call.packed_inputs.contains(0);
  const int packing = is_bytes ? packing_of(call) : 1;
  const Value zero_points = call.optional(3) ? unpack_codes(call[3], packing, scales.size(-1))
                            : is_bytes       ? middle_code(scales, packing)
                                             : scalar_like(scales, 0);
  const Value table =
      dequantize(unpack_codes(call[0], packing, call[0].size(-1) * packing), scales, zero_points,
                 {call.integer("quantize_axis", 1), call.integer("block_size", 128)});
  return gather(table, call[1], call.integer("gather_axis", 0));
}

constexpr Operator contrib_quantization_table[] = {
    {"GatherBlockQuantized", gather_block_quantized, "bits=2|4|8 block_size gather_axis quantize_axis", 0},
    {"MatMulNBits", matmul_n_bits, "K N accuracy_level bits=2|4|8 block_size weight_prepacked=0", 1},
};

}  // namespace

std::span<const Operator> contrib_quantization_operators() { return contrib_quantization_table; }

}  // namespace troupe::graph::importer
