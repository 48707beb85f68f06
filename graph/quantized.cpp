#include "graph/quantized.h"

#include <algorithm>
#include <numeric>

#include "base/errors.h"
#include "graph/inspect.h"
#include "graph/rewrite.h"

namespace troupe::graph {
namespace {

using kernels::Dequantize;

/// A panel is a multiple of this many columns, which keeps a GPU's product efficient,
constexpr std::int64_t panel_columns_unit = 256;

/// and beyond that has at most this many elements.
constexpr std::int64_t panel_elements_max = 1 << 21;

/// Of the formula for a stored value, which each reader repeats.
constexpr int stored_nodes_max = 64;

Value add_dequantize(Dequantize kind, Value bytes, Value scale, Value zero_point, const Shape& shape) {
  const Shape settings = with_size(shape, kind.axis, divide_up(shape[kind.axis], kind.block));
  zero_point = cast(unbroadcast(zero_point), scale.element());
  return bytes.builder().add(kind, {bytes, broadcast_to(scale, settings), broadcast_to(zero_point, settings)},
                             {scale.element(), shape});
}

void require_bytes(Value codes) {
  if (codes.rank() == 0 || (codes.element() != ElementType::int8 && codes.element() != ElementType::uint8))
    refuse("expected an array of int8 or uint8 codes, got {}", to_string(codes.type()));
}

/// The Dequantize within `codes`, if they come from unpack_codes.
std::optional<Value> unpacking_of(Value codes) {
  if (!codes.node().as<kernels::Cast>() || !codes.input(0).node().as<Dequantize>()) return std::nullopt;
  const Value inner = codes.input(0);
  const bool is_plain = uniform_number(inner.input(1)) == 1 && uniform_number(inner.input(2)) == 0;
  return is_plain && inner.input(0).element() == codes.element() ? std::optional{inner} : std::nullopt;
}

bool is_dequantized_weight(Value x) {
  for (int depth = 0; depth < stored_nodes_max && only_rearranges(x.node()); ++depth) x = x.input(0);
  return x.node().as<Dequantize>() && is_stored(x);
}

/// Some places along an axis: a run from `start`, or those that a list of the new graph names.
struct Pick {
  std::int64_t axis = 0;
  std::int64_t start = 0;
  std::int64_t count = 0;
  std::optional<Value> list;
  bool wraps = true;

  Value from(Value x) const {
    return list ? gather_elements(x, along(*list, axis, x.rank()), axis, wraps)
                : slice(x, axis, start, count);
  }

  /// The same places in a tensor that has one for every `factor` along `coarse_axis`, if they are whole ones.
  std::optional<Pick> coarser(std::int64_t coarse_axis, std::int64_t factor) const {
    if (axis != coarse_axis || factor == 1) return *this;
    if (list || start % factor != 0) return std::nullopt;
    return Pick{axis, start / factor, divide_up(count, factor)};
  }
};

/// Makes a stored value of the old graph anew, at the origin in hand.
Value remake(Rewriter& rewriter, Value old) {
  const Value known = rewriter.renewed(old);
  if (old.node().inputs.empty()) return known;
  const auto inputs = transformed(inputs_of(old), [&](Value x) { return remake(rewriter, x); });
  return known.builder().add(old.node().operation, inputs, old.type());
}

/// Likewise for a part of it, which is picked as early as it can be.
Value remake(Rewriter& rewriter, Value old, Pick pick) {
  const Node& node = old.node();
  const Shape shape = with_size(old.shape(), pick.axis, pick.count);
  if (node.as<kernels::Cast>()) return cast(remake(rewriter, old.input(0), pick), old.element());
  if (node.as<Broadcast>()) {
    const Value x = old.input(0);
    return broadcast_to(x.size(pick.axis) == 1 ? remake(rewriter, x) : remake(rewriter, x, pick), shape);
  }
  if (const auto* view = node.as<Transpose>()) {
    pick.axis = view->permutation[pick.axis];
    return transpose(remake(rewriter, old.input(0), pick), view->permutation);
  }
  if (const auto* kind = node.as<Dequantize>()) {
    const std::optional<Pick> bytes = pick.coarser(old.rank() - 1, kind->packing);
    const std::optional<Pick> blocks = pick.coarser(kind->axis, kind->block);
    if (bytes && blocks) {
      // Only a real gather finds an index that is out of range.
      const Value codes = bytes->from(remake(rewriter, old.input(0)));
      const Value scale = remake(rewriter, old.input(1), *blocks);
      return add_dequantize(*kind, codes, scale, remake(rewriter, old.input(2), *blocks), shape);
    }
  }
  return pick.from(remake(rewriter, old));
}

/// How much of an axis of a product's right side to make at once. It is all if a part takes as much.
std::int64_t panel_size(Value right, std::int64_t axis) {
  const std::int64_t whole = right.size(axis);
  Value x = right;
  for (; !x.node().as<Dequantize>(); x = x.input(0)) {
    if (const auto* view = x.node().as<Transpose>()) {
      axis = view->permutation[axis];
    } else if (!x.node().as<kernels::Cast>() && !x.node().as<Broadcast>()) {
      return whole;
    }
  }
  const Dequantize& kind = *x.node().as<Dequantize>();
  const std::int64_t unit = std::lcm(panel_columns_unit, kind.axis == axis ? kind.block : 1);
  return std::max<std::int64_t>(panel_elements_max / (x.count() / x.size(axis)) / unit, 1) * unit;
}

Value product_by_rows(Rewriter& rewriter, Value product) {
  const Value right = product.input(1);
  const Value left = rewriter.renewed(product.input(0));
  const std::int64_t height = panel_size(right, right.rank() - 2);
  std::optional<Value> total;
  if (product.node().inputs.size() > 2) total = widen(rewriter.renewed(product.input(2)));
  for (std::int64_t start = 0; start < right.size(-2); start += height) {
    const Pick pick{right.rank() - 2, start, std::min(height, right.size(-2) - start)};
    const Value part = widen(left.builder().add(
        product.node().operation, {slice(left, -1, start, pick.count), remake(rewriter, right, pick)},
        product.type()));
    total = total ? *total + part : part;
  }
  return cast(*total, product.element());
}

Value product_by_panels(Rewriter& rewriter, Value product) {
  const Value right = product.input(1);
  // The gradient of an output projection sums over a vocabulary, so the narrowest panel would be large.
  if (right.size(-2) * panel_columns_unit > 4 * panel_elements_max) return product_by_rows(rewriter, product);
  const Value left = rewriter.renewed(product.input(0));
  const std::int64_t width = panel_size(right, right.rank() - 1);
  std::vector<Value> panels;
  for (std::int64_t start = 0; start < right.size(-1); start += width) {
    const Pick pick{right.rank() - 1, start, std::min(width, right.size(-1) - start)};
    std::vector inputs{left, remake(rewriter, right, pick)};
    if (product.node().inputs.size() > 2) inputs.push_back(pick.from(rewriter.renewed(product.input(2))));
    TensorType type{product.element(), with_size(product.shape(), pick.axis, pick.count)};
    panels.push_back(left.builder().add(product.node().operation, inputs, std::move(type)));
  }
  return concat(panels, -1);
}

std::optional<Value> gather_before_dequantizing(Rewriter& rewriter, Value old) {
  const auto& gather = *old.node().as<kernels::Gather>();
  const Value list = unbroadcast(old.input(1));
  if (list.count() != old.size(gather.axis) || list.count() != list.size(gather.axis)) return std::nullopt;
  return remake(rewriter, old.input(0), {gather.axis, 0, list.count(), rewriter.renewed(list), gather.wraps});
}

std::optional<Value> with_own_weights(Rewriter& rewriter, Value old) {
  const Node& node = old.node();
  const std::vector<bool> are_weights = transformed(inputs_of(old), is_dequantized_weight);
  if (std::ranges::count(are_weights, true) == 0 || is_stored(old)) return std::nullopt;

  if (node.as<kernels::MatMul>() && are_weights[1] && !are_weights[0])
    return product_by_panels(rewriter, old);
  if (node.as<kernels::Gather>() && are_weights[0]) {
    if (const std::optional<Value> picked = gather_before_dequantizing(rewriter, old)) return picked;
  }
  std::vector<Value> inputs;
  for (std::size_t position = 0; position < are_weights.size(); ++position) {
    const Value x = old.input(position);
    inputs.push_back(are_weights[position] ? remake(rewriter, x) : rewriter.renewed(x));
  }
  return inputs[0].builder().add(node.operation, inputs, old.type());
}

/// The Dequantize of which the right side of a product is the transpose, if a QuantizedMatMul can read it.
std::optional<Value> packed_weights_of(Value product) {
  const auto is_matrix = [](Value x) { return x.rank() >= 2 && x.count() == x.size(-2) * x.size(-1); };
  Value x = product.input(1);
  if (!is_matrix(x) || x.element() != product.element()) return std::nullopt;
  const Strides strides = layout_of(x).operand.strides;
  const Shape shape{x.size(-1), x.size(-2)};
  x = viewed_by(x);
  const auto* kind = x.node().as<Dequantize>();
  if (!kind || !is_stored(x) || x.shape() != shape || strides.end()[-2] != 1 || strides.back() != shape[1])
    return std::nullopt;
  constexpr std::int64_t group = kernels::QuantizedMatMul::group;
  const auto is_constant_in_row = [&](std::size_t input) {
    return layout_of(x.input(input)).operand.strides[1] == 0;
  };
  const bool has_groups = kind->axis == 1
                              ? kind->block % group == 0
                              : kind->block == 1 && is_constant_in_row(1) && is_constant_in_row(2);
  const bool suits = has_groups && kind->packing <= 2 && shape[1] % group == 0 &&
                     layout_of(x.input(0)).operand.strides[1] == 1;
  return suits ? std::optional{x} : std::nullopt;
}

std::optional<Value> on_packed_weights(Rewriter& rewriter, Value old, bool honours_rounding) {
  const std::optional<Value> weights =
      old.node().as<kernels::MatMul>() ? packed_weights_of(old) : std::nullopt;
  if (!weights) return std::nullopt;
  const Dequantize& kind = *weights->node().as<Dequantize>();
  const std::int64_t depth = weights->size(1);
  const kernels::QuantizedMatMul product{kind.packing, kind.axis == 1 ? kind.block : depth,
                                         kind.allows_int8_factor && honours_rounding};
  const auto settings = [&](std::size_t input) {
    return slice(remake(rewriter, weights->input(input)), 1, 0, divide_up(depth, product.block));
  };
  // Zero points that are packed like the codes stay so.
  const Value stored =
      weights->input(2).node().as<kernels::Cast>() ? weights->input(2).input(0) : weights->input(2);
  const std::optional<Value> unpacking = unpacking_of(stored);
  const Value packed = unpacking ? unpacking->input(0) : stored;
  const bool stays_packed = kind.axis == 1 && stored.element() == weights->input(0).element() &&
                            (unpacking ? unpacking->node().as<Dequantize>()->packing : 1) == kind.packing;
  std::vector inputs{reshape(rewriter.renewed(old.input(0)), {-1, depth}),
                     remake(rewriter, weights->input(0)), settings(1),
                     stays_packed ? remake(rewriter, packed) : settings(2)};
  const TensorType type{old.element(), {inputs[0].size(0), old.size(-1)}};
  if (old.node().inputs.size() > 2) inputs.push_back(reshape(rewriter.renewed(old.input(2)), type.shape));
  return reshape(inputs[0].builder().add(product, inputs, type), old.shape());
}

bool has_quantized_values(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) { return node.as<Dequantize>() != nullptr; });
}

}  // namespace

Value dequantize(Value codes, Value scale, Value zero_point, Blocks blocks) {
  require_bytes(codes);
  if (scale.element() != ElementType::float32 && !is_half(scale.element()))
    refuse("a scale must be float32, float16 or bfloat16, got {}", to_string(scale.type()));
  if (blocks.size < 1) refuse("a block cannot have the size {}", blocks.size);
  Dequantize kind{.axis = normalize_axis(blocks.axis, codes.rank()),
                  .allows_int8_factor = blocks.allows_int8_factor};
  kind.block = std::min(blocks.size, std::max<std::int64_t>(codes.size(kind.axis), 1));
  const std::optional<Value> unpacking = unpacking_of(codes);
  if (unpacking) kind.packing = unpacking->node().as<Dequantize>()->packing;
  return add_dequantize(kind, unpacking ? unpacking->input(0) : codes, scale, zero_point, codes.shape());
}

Value unpack_codes(Value bytes, int packing, std::int64_t columns) {
  require_bytes(bytes);
  ensure(packing == 1 || packing == 2 || packing == 4, "a byte holds 1, 2 or 4 codes");
  bytes = slice(bytes, -1, 0, divide_up<std::int64_t>(columns, packing));
  if (packing == 1) return bytes;
  const Shape shape = with_size(bytes.shape(), bytes.rank() - 1, columns);
  const Value one = scalar(bytes.builder(), ElementType::float32, 1);
  return cast(add_dequantize({packing}, bytes, one, scalar_like(one, 0), shape), bytes.element());
}

bool is_stored(Value x) {
  std::vector open{x};
  for (int seen = 0; !open.empty() && seen < stored_nodes_max; ++seen) {
    const Node& node = open.back().node();
    open.pop_back();
    if (node.as<Parameter>() || node.as<Literal>()) continue;
    if (!only_rearranges(node) && !node.as<Dequantize>()) return false;
    for (const NodeIndex input : node.inputs) open.emplace_back(x.builder(), input);
  }
  return open.empty();
}

Graph multiply_packed(Graph graph, bool honours_rounding) {
  if (!has_quantized_values(graph)) return graph;
  return Rewriter::apply(std::move(graph), [&](Rewriter& rewriter, Value old) {
    return on_packed_weights(rewriter, old, honours_rounding);
  });
}

Graph dequantize_at_readers(Graph graph) {
  if (!has_quantized_values(graph)) return graph;
  return Rewriter::apply(std::move(graph), with_own_weights);
}

}  // namespace troupe::graph
