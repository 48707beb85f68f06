// Operators that choose among their inputs, so that the values decide how much comes out.

#include <cmath>

#include "graph/onnx/operators.h"

namespace troupe::graph::importer {
namespace {

/// Of a slice that Unique compares. Each takes a sort.
constexpr std::int64_t unique_width_max = 4096;

/// With the least corner first.
Value box_corners(const Call& call) {
  const std::vector<Value> halves = chunks(cast(call[0], ElementType::float32), 2, 2);
  if (call.flag("center_point_box")) return concat({halves[0] - halves[1] / 2, halves[0] + halves[1] / 2}, 2);
  return concat({minimum(halves[0], halves[1]), maximum(halves[0], halves[1])}, 2);
}

Results non_max_suppression(const Call& call) {
  const Value scores = widen(call[1]);
  require_rank(scores, 3, 3);
  const std::int64_t classes = scores.size(1);
  const std::int64_t count = scores.size(2);
  const std::int64_t lines = scores.size(0) * classes;
  if (call[0].shape() != Shape{scores.size(0), count, 4})
    refuse("the boxes {} do not suit the scores {}", to_string(call[0].shape()), to_string(scores.shape()));
  const std::int64_t kept_max =
      call.optional(2) ? std::clamp<std::int64_t>(integer_of(call[2]), 0, count) : 0;
  if (kept_max == 0 || lines == 0) return full(call.builder, {ElementType::int64, {0, 3}}, 0);

  const Value is_candidate =
      call.optional(4) ? less(cast(reshape(call[4], {}), scores.element()), scores) : equal(scores, scores);
  const Value order =
      sort_positions(select(is_candidate, scores, scalar_like(scores, -INFINITY)), 2, /*descending=*/true);
  const Value boxes = gather_elements(unsqueeze(box_corners(call), 1), unsqueeze(order, 3), 2);
  const Value candidates = sum(cast(is_candidate, ElementType::int64), {2});
  const Value ranks = call.builder.add(kernels::Suppress{call.optional(3) ? real_of(call[3]) : 0},
                                       {reshape(boxes, {lines, count, 4}), reshape(candidates, {lines, 1})},
                                       {ElementType::int64, {lines, kept_max}});
  const Value kept =
      call.keep(select(less(ranks, 0), ranks, gather_elements(reshape(order, {lines, count}), ranks, 1)));

  const Value places = unsqueeze(positions_of_true(less_equal(0, kept)), 1);
  const Value line = places / kept_max;
  return concat({line / classes, modulo(line, classes), gather(reshape(kept, {kept.count()}), places, 0)}, 1);
}

/// Sorts by each column in turn, from the last. That leaves equal rows in their order.
Value lexicographic_order(Value rows) {
  if (rows.size(1) > unique_width_max)
    refuse("it compares slices of at most {} elements, not {}", unique_width_max, rows.size(1));
  Value order = iota(rows.builder(), rows.size(0));
  for (std::int64_t column = rows.size(1); column-- > 0;) {
    const Value keys = gather(squeeze(slice(rows, 1, column, 1), 1), order, 0);
    order = gather(order, sort_positions(keys, 0, /*descending=*/false), 0);
  }
  return order;
}

Results unique(const Call& call) {
  const Value x = call.has("axis") ? call[0] : reshape(call[0], {call[0].count()});
  const std::int64_t axis = call.integer("axis", 0);
  const std::int64_t count = x.size(axis);
  const Value none = full(call.builder, {ElementType::int64, {0}}, 0);
  if (count == 0) return {x, none, none, none};

  const Value rows = flatten(move_axis(x, axis, 0), 1);
  const Value order = call.keep(lexicographic_order(rows));
  const Value sorted = gather(rows, order, 0);
  const Value differences = cast(
      logical_not(equal(slice(sorted, 0, 1, count - 1), slice(sorted, 0, 0, count - 1))), ElementType::int64);
  const Value is_first =
      call.keep(minimum(concat({list_of(call.builder, {1}), squeeze(sum(differences, {1}), 1)}, 0), 1));

  Value firsts = gather(order, positions_of_true(is_first), 0);
  Value numbers = scan(Reduction::sum, is_first, 0) - 1;
  if (!call.flag("sorted", true)) {
    const Value by_appearance = sort_positions(firsts, 0, /*descending=*/false);
    firsts = gather(firsts, by_appearance, 0);
    numbers = gather(sort_positions(by_appearance, 0, /*descending=*/false), numbers, 0);
  }
  const auto filled = [&](Value like, double number) { return full(call.builder, like.type(), number); };
  return {gather(x, firsts, axis), firsts,
          scatter_elements(filled(order, 0), order, numbers, 0, Reduction::replace),
          scatter_elements(filled(firsts, 0), numbers, filled(order, 1), 0, Reduction::sum)};
}

Results non_zero(const Call& call) {
  const Shape& shape = call[0].shape();
  const Value strides = unsqueeze(list_of(call.builder, dense_strides(shape)), 1);
  return binary(BinaryFunction::remainder, positions_of_true(call[0]) / strides,
                unsqueeze(list_of(call.builder, shape), 1));
}

Results compress(const Call& call) {
  const Value x = call.has("axis") ? call[0] : reshape(call[0], {call[0].count()});
  return gather(x, positions_of_true(call[1]), call.integer("axis", 0));
}

constexpr Operator selection_table[] = {
    {"Compress", compress, "axis"},
    {"NonMaxSuppression", non_max_suppression, "center_point_box", 0},
    {"NonZero", non_zero},
    {"Unique", unique, "axis sorted"},
};

}  // namespace

std::span<const Operator> selection_operators() { return selection_table; }

}  // namespace troupe::graph::importer
