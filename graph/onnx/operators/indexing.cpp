// Operators that move elements by indices.

#include "graph/onnx/operators.h"

namespace troupe::graph::importer {
namespace {

Results gather_slices(const Call& call) { return gather(call[0], call[1], call.integer("axis", 0)); }

/// The part of the data that the indices span along the axes other than the call's.
Value indexed_region(const Call& call) {
  Value data = call[0];
  const Value indices = call[1];
  require_rank(indices, data.rank(), data.rank());
  const std::int64_t axis = normalize_axis(call.integer("axis", 0), data.rank());
  for (const std::int64_t other : all_axes(data)) {
    if (other != axis) data = slice(data, other, 0, indices.size(other));
  }
  return data;
}

Results gather_each(const Call& call) {
  const Value region = indexed_region(call);
  return gather_elements(region, call[1], call.integer("axis", 0));
}

/// Looks the indices up rather than multiplying them, so that each wraps and is checked against its own axis.
Value offsets_along(Value indices, std::int64_t size, std::int64_t stride) {
  return gather(iota(indices.builder(), size) * stride, indices, 0);
}

/// Turns the tuples on the last axis into row-major positions within `shape`.
Value flat_positions(Value tuples, const Shape& shape) {
  const Strides strides = dense_strides(shape);
  Value positions = full(tuples.builder(), {ElementType::int64, sizes(tuples, 0, tuples.rank() - 1)}, 0);
  for (std::int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    const Value indices = squeeze(slice(tuples, -1, axis, 1), -1);
    if (shape.size() == 1) return indices;
    const Value offsets = offsets_along(indices, shape[axis], strides[axis]);
    positions = axis == 0 ? offsets : positions + offsets;
  }
  return positions;
}

Results gather_nd(const Call& call) {
  const Value data = call[0];
  const Value tuples = call[1];
  const std::int64_t batch_rank = checked_extent("batch_dims", call.integer("batch_dims", 0), 0);
  require_rank(tuples, batch_rank + 1, rank_max);
  const Shape indexed = sizes(data, batch_rank, batch_rank + tuples.size(-1));
  const Shape slice_shape = sizes(data, batch_rank + tuples.size(-1), data.rank());
  const Value positions = flat_positions(tuples, indexed);
  const Shape batch = sizes(data, 0, batch_rank);
  const Value table = reshape(data, joined(batch, {element_count(indexed), element_count(slice_shape)}));
  const std::int64_t count = element_count(sizes(positions, batch_rank, positions.rank()));
  const Value listed = reshape(positions, joined(sizes(positions, 0, batch_rank), {count, 1}));
  return reshape(gather_elements(table, listed, batch_rank), joined(positions.shape(), slice_shape));
}

Reduction scatter_reduction(const Call& call) {
  const std::string name = call.text("reduction", "none");
  if (name == "none") return Reduction::replace;
  if (name == "add") return Reduction::sum;
  if (name == "mul") return Reduction::product;
  return name == "max" ? Reduction::maximum : Reduction::minimum;
}

/// The kernel rounds after each update that it folds in.
template <Formula scatter>
Results accumulating(const Call& call) {
  const Reduction reduction = scatter_reduction(call);
  return reduction == Reduction::sum || reduction == Reduction::product ? in_float32<scatter>(call)
                                                                        : scatter(call);
}

Results scatter_each(const Call& call) {
  const Value data = call[0];
  const Value region = indexed_region(call);
  const Value changed =
      scatter_elements(region, call[1], call[2], call.integer("axis", 0), scatter_reduction(call));
  if (changed.shape() == data.shape()) return changed;

  const Shape corner(data.rank());
  const Value inside = pad(full(call.builder, {ElementType::boolean, changed.shape()}, 1),
                           scalar(call.builder, ElementType::boolean, 0), data.shape(), corner);
  return select(inside, pad(changed, scalar_like(data, 0), data.shape(), corner), data);
}

Results scatter_nd(const Call& call) {
  const Value data = call[0];
  const Value positions = flat_positions(call[1], sizes(data, 0, call[1].size(-1)));
  const Value table = flatten(data, call[1].size(-1));
  const Value updates = reshape(call[2], {positions.count(), table.size(1)});
  const Value listed = reshape(positions, {positions.count(), 1});
  return reshape(scatter_elements(table, listed, updates, 0, scatter_reduction(call)), data.shape());
}

Results tensor_scatter(const Call& call) {
  const Value cache = call[0];
  const std::int64_t axis = call.integer("axis", -2);
  Value positions = along(iota(call.builder, call[1].size(axis)), axis, cache.rank());
  if (call.optional(2)) positions = positions + along(call[2], 0, cache.rank());
  if (call.text("mode", "linear") == "circular")
    positions = modulo(positions, list_of(call.builder, {cache.size(axis)}));
  return scatter_elements(cache, positions, call[1], axis, Reduction::replace);
}

Results one_hot(const Call& call) {
  const std::int64_t depth = integer_of(call[1]);
  const std::int64_t axis = call.integer("axis", -1);
  const Value given = unsqueeze(cast(call[0], ElementType::int64), axis);
  const Value indices = select(less(given, 0), given + depth, given);
  const std::vector<Value> off_on = chunks(reshape(call[2], {2}), 0, 2);
  return select(equal(indices, along(iota(call.builder, depth), axis, indices.rank())), off_on[1], off_on[0]);
}

Results reverse_sequence(const Call& call) {
  const Value x = call[0];
  const std::int64_t time_axis = call.integer("time_axis", 0);
  const Value times = along(iota(call.builder, x.size(time_axis)), time_axis, x.rank());
  const Value lengths = along(call[1], call.integer("batch_axis", 1), x.rank());
  return gather_elements(x, select(less(times, lengths), lengths - 1 - times, times), time_axis);
}

Results top_k(const Call& call) {
  const std::int64_t axis = call.integer("axis", -1);
  const std::int64_t count = call.optional(1) ? integer_of(call[1]) : call.integer("k");
  const Value positions = slice(sort_positions(call[0], axis, call.flag("largest", true)), axis, 0, count);
  return {gather_elements(call[0], positions, axis), positions};
}

constexpr Operator indexing_table[] = {
    {"Gather", gather_slices, "axis"},
    {"GatherElements", gather_each, "axis"},
    {"GatherND", gather_nd, "batch_dims"},
    {"OneHot", one_hot, "axis", 1},
    {"ReverseSequence", reverse_sequence, "batch_axis time_axis"},
    {"Scatter", scatter_each, "axis"},
    {"ScatterElements", accumulating<scatter_each>, "axis reduction=none|add|mul|max|min"},
    {"ScatterND", accumulating<scatter_nd>, "reduction=none|add|mul|max|min"},
    {"TensorScatter", tensor_scatter, "axis mode=linear|circular"},
    {"TopK", top_k, "axis k largest sorted"},
};

}  // namespace

std::span<const Operator> indexing_operators() { return indexing_table; }

}  // namespace troupe::graph::importer
