// Operators that make tensors, read their shapes, or rearrange them in a regular way.

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/elements.h"
#include "graph/onnx/limits.h"
#include "graph/onnx/operators.h"
#include "graph/onnx/operators/integers.h"

namespace troupe::graph::importer {
namespace {

Results constant(const Call& call) {
  if (call.has("value_int")) return reshape(list_of(call.builder, {call.integer("value_int")}), {});
  if (call.has("value_ints")) return list_of(call.builder, call.integers("value_ints"));
  if (call.has("value_float")) return scalar(call.builder, ElementType::float32, call.real("value_float", 0));
  if (call.has("value_floats"))
    return list_of(call.builder, call.reals("value_floats"), ElementType::float32);
  return call.tensor("value");
}

Results constant_of_shape(const Call& call) {
  const Value value =
      call.has("value") ? call.tensor("value") : scalar(call.builder, ElementType::float32, 0);
  return broadcast_to(reshape(value, {}), integers_of(call[0]));
}

Results range(const Call& call) {
  if (!is_floating(call[0].element())) return integer_range(call[0], call[1], call[2]);
  const double start = real_of(call[0]);
  const double delta = real_of(call[2]);
  const double count = std::ceil((real_of(call[1]) - start) / delta);
  if (!(count < 0x1p53) || delta == 0)
    refuse("steps of {} never lead from {} to {}", delta, start, real_of(call[1]));
  const Value first = widen(reshape(call[0], {}));
  Value values = iota(call.builder, static_cast<std::int64_t>(std::max(count, 0.0)), first.element());
  if (delta != 1) values = values * delta;
  if (start != 0) values = values + first;
  return cast(values, call[0].element());
}

/// How far each element of a matrix lies above the main diagonal.
Value diagonal_numbers(Value matrices) {
  return iota(matrices.builder(), matrices.size(-1)) -
         unsqueeze(iota(matrices.builder(), matrices.size(-2)), 1);
}

Results eye_like(const Call& call) {
  return cast(equal(diagonal_numbers(call[0]), call.integer("k", 0)),
              call.element("dtype", call[0].element()));
}

Results trilu(const Call& call) {
  const Value numbers = diagonal_numbers(call[0]);
  const Value last = reshape(call.optional(1).value_or(scalar_like(numbers, 0)), {});
  const Value kept = call.flag("upper", true) ? less_equal(last, numbers) : less_equal(numbers, last);
  return only_where(kept, call[0]);
}

Results shape_of(const Call& call) {
  const std::int64_t rank = call[0].rank();
  const auto clamped = [&](std::int64_t axis) {
    return std::clamp<std::int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
  };
  return list_of(call.builder,
                 sizes(call[0], clamped(call.integer("start", 0)), clamped(call.integer("end", rank))));
}

Results count_of(const Call& call) { return reshape(list_of(call.builder, {call[0].count()}), {}); }

Results reshape_to(const Call& call) {
  Shape shape = integers_of(call[1]);
  for (std::int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] == 0 && !call.flag("allowzero")) shape[axis] = call[0].size(axis);
  }
  return reshape(call[0], std::move(shape));
}

Results reinterpret(const Call& call) { return bitcast(call[0], call.element("to", call[0].element())); }

Results flatten_at(const Call& call) { return flatten(call[0], call.integer("axis", 1)); }

Results squeeze_axes(const Call& call) {
  Value x = call[0];
  Axes axes = ascending(call.integers("axes", 1), x.rank());
  if (axes.empty()) return reshape(x, without_unit_axes(x.shape()));
  for (; !axes.empty(); axes.pop_back()) x = squeeze(x, axes.back());
  return x;
}

Results unsqueeze_axes(const Call& call) {
  const Axes axes = call.integers("axes", 1);
  Shape shape = call[0].shape();
  for (const std::int64_t axis : ascending(axes, call[0].rank() + std::ssize(axes))) {
    shape.insert(shape.begin() + axis, 1);
  }
  return reshape(call[0], std::move(shape));
}

Results permute(const Call& call) {
  Axes reversed = all_axes(call[0]);
  std::ranges::reverse(reversed);
  return transpose(call[0], call.has("perm") ? call.integers("perm") : reversed);
}

Results expand(const Call& call) {
  return broadcast_to(call[0], broadcast_shapes(call[0].shape(), integers_of(call[1])));
}

Results tile(const Call& call) {
  const Shape repeats = integers_of(call[1]);
  require_count("repeats", repeats.size(), call[0].rank());
  Shape single;
  Shape repeated;
  Shape shape;
  for (std::int64_t axis = 0; axis < call[0].rank(); ++axis) {
    const std::int64_t size = call[0].size(axis);
    single.insert(single.end(), {1, size});
    repeated.insert(repeated.end(), {repeats[axis], size});
    shape.push_back(element_count(Shape{size, repeats[axis]}));
  }
  return reshape(broadcast_to(reshape(call[0], single), repeated), shape);
}

Results concatenate(const Call& call) { return concat(call.all_inputs(), call.integer("axis")); }

Results split_axis(const Call& call) {
  const std::int64_t axis = call.integer("axis", 0);
  const std::int64_t size = call[0].size(axis);
  Shape parts = call.integers("split", 1);
  if (parts.empty()) {
    const std::int64_t count = call.integer("num_outputs", static_cast<std::int64_t>(call.output_count));
    if (count < 1 || std::cmp_greater(count, nodes_max)) refuse("it cannot have {} outputs", count);
    const std::int64_t longest = divide_up(size, count);
    for (std::int64_t part = 0; part < count; ++part) {
      parts.push_back(std::clamp<std::int64_t>(size - part * longest, 0, longest));
    }
  }
  return split_along(call[0], axis, parts);
}

/// Python's x[start:end:step] along an axis.
Value slice_clamped(Value x, std::int64_t axis, std::int64_t start, std::int64_t end, std::int64_t step) {
  const std::int64_t size = x.size(axis);
  if (step == 0) refuse("a step cannot be 0");
  if (size == 0) return x;
  step = std::clamp(step, -size, size);
  const std::int64_t shift = step < 0 ? 1 : 0;
  start = std::clamp<std::int64_t>(start < 0 ? start + size : start, 0, size - shift);
  end = std::clamp(end < 0 ? end + size : end, -shift, size - shift);
  const std::int64_t span = std::max<std::int64_t>(step < 0 ? start - end : end - start, 0);
  return slice(x, axis, start, divide_up(span, std::abs(step)), step);
}

Results slice_axes(const Call& call) {
  const Shape starts = call.integers("starts", 1);
  const Shape ends = call.integers("ends", 2);
  const Axes axes = call.integers("axes", 3);
  const Shape steps = call.integers("steps", 4);
  require_count("ends", ends.size(), starts.size());
  if (!axes.empty()) require_count("axes", axes.size(), starts.size());
  if (!steps.empty()) require_count("steps", steps.size(), starts.size());
  Value x = call[0];
  for (std::int64_t entry = 0; entry < std::ssize(starts); ++entry) {
    x = slice_clamped(x, axes.empty() ? entry : axes[entry], starts[entry], ends[entry],
                      steps.empty() ? 1 : steps[entry]);
  }
  return x;
}

/// Pads an axis with its own elements.
Value pad_from_within(Value x, std::int64_t axis, std::int64_t before, std::int64_t padded,
                      std::string_view mode) {
  const std::int64_t size = x.size(axis);
  if (padded == size) return x;
  const Value positions = iota(x.builder(), padded) - before;
  if (mode == "edge" || size == 1) return gather(x, minimum(maximum(positions, 0), size - 1), axis);
  if (mode == "wrap") return gather(x, modulo(positions, size), axis);
  return gather(x, size - 1 - abs(modulo(positions, 2 * size - 2) - (size - 1)), axis);
}

/// `amounts` has those before each of the `axes`, and then those after. A negative one crops.
Value pad_or_crop(Value x, const Axes& axes, const Shape& amounts, Value filler, std::string_view mode) {
  require_count("pads", amounts.size(), 2 * axes.size());
  Shape before(x.rank());
  Shape shape = x.shape();
  for (std::size_t entry = 0; entry < axes.size(); ++entry) {
    const std::int64_t axis = normalize_axis(axes[entry], x.rank());
    const std::int64_t front = checked_extent("a padding", amounts[entry], -extent_max);
    const std::int64_t back = checked_extent("a padding", amounts[axes.size() + entry], -extent_max);
    shape[axis] += front + back;
    before[axis] = std::max<std::int64_t>(front, 0);
    const std::int64_t cropped = before[axis] - front;
    if (shape[axis] < 0) refuse("the pads {} crop more than there is", to_string(amounts));
    x = slice(x, axis, cropped,
              std::max<std::int64_t>(x.size(axis) - cropped + std::min<std::int64_t>(back, 0), 0));
    if (mode != "constant") x = pad_from_within(x, axis, before[axis], shape[axis], mode);
  }
  return mode == "constant" ? pad(x, filler, shape, before) : x;
}

Results pad_axes(const Call& call) {
  const Value x = call[0];
  const bool has_filler = call.optional(2) && call[2].count() > 0;
  return pad_or_crop(x, call.optional(3) ? integers_of(call[3]) : all_axes(x), call.integers("pads", 1),
                     has_filler ? call[2] : scalar_like(x, call.real("value", 0)),
                     call.text("mode", "constant"));
}

Results center_crop_pad(const Call& call) {
  const Axes axes = call.has("axes") ? call.integers("axes") : all_axes(call[0]);
  const Shape wanted = integers_of(call[1]);
  require_count("shape", wanted.size(), axes.size());
  Shape amounts(2 * axes.size());
  for (std::size_t entry = 0; entry < axes.size(); ++entry) {
    const std::int64_t growth = checked_extent("a size", wanted[entry], 0) - call[0].size(axes[entry]);
    amounts[entry] = growth / 2;
    amounts[axes.size() + entry] = growth - growth / 2;
  }
  return pad_or_crop(call[0], axes, amounts, scalar_like(call[0], 0), "constant");
}

Results depth_to_space(const Call& call) {
  const Value x = call[0];
  require_rank(x, 4, 4);
  const std::int64_t block = checked_extent("blocksize", call.integer("blocksize"), 1);
  const std::int64_t depth = x.size(1) / (block * block);
  const Value blocks =
      call.text("mode", "DCR") == "DCR"
          ? transpose(reshape(x, {x.size(0), block, block, depth, x.size(2), x.size(3)}), {0, 3, 4, 1, 5, 2})
          : transpose(reshape(x, {x.size(0), depth, block, block, x.size(2), x.size(3)}), {0, 1, 4, 2, 5, 3});
  return reshape(blocks, {x.size(0), depth, x.size(2) * block, x.size(3) * block});
}

Results space_to_depth(const Call& call) {
  const Value x = call[0];
  require_rank(x, 4, 4);
  const std::int64_t block = checked_extent("blocksize", call.integer("blocksize"), 1);
  const std::int64_t height = x.size(2) / block;
  const std::int64_t width = x.size(3) / block;
  const Value blocks = reshape(x, {x.size(0), x.size(1), height, block, width, block});
  const Axes order = call.text("mode", "DCR") == "DCR" ? Axes{0, 3, 5, 1, 2, 4} : Axes{0, 1, 3, 5, 2, 4};
  return reshape(transpose(blocks, order), {x.size(0), x.size(1) * block * block, height, width});
}

constexpr Operator shape_table[] = {
    {"BitCast", reinterpret, "to=element"},
    {"CenterCropPad", center_crop_pad, "axes"},
    {"Concat", concatenate, "axis"},
    {"Constant", constant, "value value_int value_ints value_float value_floats"},
    {"ConstantOfShape", constant_of_shape, "value"},
    {"DepthToSpace", depth_to_space, "blocksize mode=DCR|CRD"},
    {"Expand", expand},
    {"EyeLike", eye_like, "dtype=element k"},
    {"Flatten", flatten_at, "axis"},
    {"Pad", pad_axes, "mode=constant|reflect|edge|wrap pads value", 1},
    {"Range", range, "stash_type", 0},
    {"Reshape", reshape_to, "allowzero"},
    {"Shape", shape_of, "start end"},
    {"Size", count_of},
    {"Slice", slice_axes, "starts ends axes"},
    {"SpaceToDepth", space_to_depth, "blocksize mode=DCR|CRD"},
    {"Split", split_axis, "axis split num_outputs"},
    {"Squeeze", squeeze_axes, "axes"},
    {"Tile", tile},
    {"Transpose", permute, "perm"},
    {"Trilu", trilu, "upper"},
    {"Unsqueeze", unsqueeze_axes, "axes"},
};

}  // namespace

std::span<const Operator> shape_operators() { return shape_table; }

}  // namespace troupe::graph::importer
