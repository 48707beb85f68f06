// Operators that slide a window over an image.

#include "graph/onnx/operators/windows.h"

#include <algorithm>
#include <utility>

#include "base/elements.h"
#include "graph/onnx/operators.h"
#include "graph/onnx/operators/integers.h"

namespace troupe::graph::importer {
namespace {

using PoolKind = kernels::Pool::Kind;

struct Sliding {
  kernels::Window window;
  Shape padding_after;
  Shape output;  ///< The spatial axes alone.

  std::int64_t reach(std::size_t axis) const { return (window.size[axis] - 1) * window.dilations[axis] + 1; }

  /// The odd element goes after if `upper`.
  void pad_evenly(std::size_t axis, std::int64_t total, bool upper) {
    total = std::max<std::int64_t>(total, 0);
    window.padding_before[axis] = upper ? total / 2 : total - total / 2;
    padding_after[axis] = total - window.padding_before[axis];
  }
};

Shape spatial_shape(Value image) {
  require_rank(image, 3, 5);
  return sizes(image, 2, image.rank());
}

/// An attribute with `count` entries, none below `lowest`, which is also its default.
Shape window_list(const Call& call, std::string_view name, std::size_t count, std::int64_t lowest) {
  Shape list = call.integers(name);
  if (list.empty()) list.assign(count, lowest);
  require_count(name, list.size(), count);
  for (const std::int64_t entry : list) checked_extent(name, entry, lowest);
  return list;
}

Sliding sliding_as_written(const Call& call, const Shape& size, std::size_t axes) {
  require_count("kernel_shape", size.size(), axes);
  for (const std::int64_t entry : size) checked_extent("a window's size", entry, 1);
  const Shape pads =
      call.text("auto_pad", "") == "VALID" ? Shape(2 * axes) : window_list(call, "pads", 2 * axes, 0);
  const auto middle = pads.begin() + std::ssize(size);
  return {{size,
           window_list(call, "strides", axes, 1),
           window_list(call, "dilations", axes, 1),
           {pads.begin(), middle}},
          {middle, pads.end()}};
}

Sliding slide(const Call& call, const Shape& image, const Shape& size) {
  Sliding sliding = sliding_as_written(call, size, image.size());
  const std::string auto_pad = call.text("auto_pad", "");
  for (std::size_t axis = 0; axis < image.size(); ++axis) {
    const std::int64_t length = checked_extent("an image's size", image[axis], 0);
    const std::int64_t stride = sliding.window.strides[axis];
    if (auto_pad.starts_with("SAME")) {
      const std::int64_t covered = (divide_up(length, stride) - 1) * stride + sliding.reach(axis);
      sliding.pad_evenly(axis, covered - length, auto_pad == "SAME_UPPER");
    }
    const std::int64_t end = sliding.window.padding_before[axis] + length;
    std::int64_t travel = end + sliding.padding_after[axis] - sliding.reach(axis);
    // Rounding up adds no window that would start beyond the image.
    if (call.flag("ceil_mode") && (travel + stride - 1) / stride * stride < end) travel += stride - 1;
    if (travel < 0)
      refuse("the window {} is larger than the padded image {}", to_string(size), to_string(image));
    sliding.output.push_back(travel / stride + 1);
  }
  return sliding;
}

Results conv(const Call& call) { return convolution_of(call, call[0], call[1], call.optional(2)); }

Results transposed_convolution(const Call& call) {
  const Value x = call[0];
  const Shape given = spatial_shape(x);
  Sliding sliding = sliding_as_written(call, spatial_shape(call[1]), given.size());
  const Shape extra = window_list(call, "output_padding", given.size(), 0);
  const std::string auto_pad = call.text("auto_pad", "");
  Shape asked = call.integers("output_shape");
  if (std::ssize(asked) == x.rank()) asked.erase(asked.begin(), asked.begin() + 2);
  if (!asked.empty()) require_count("output_shape", asked.size(), given.size());

  const std::int64_t groups = checked_extent("group", call.integer("group", 1), 1);
  Shape shape{x.size(0), element_count(Shape{call[1].size(1), groups})};
  Shape reached = shape;
  for (std::size_t axis = 0; axis < given.size(); ++axis) {
    const std::int64_t stride = sliding.window.strides[axis];
    const std::int64_t full_length =
        (checked_extent("an image's size", given[axis], 1) - 1) * stride + sliding.reach(axis);
    std::int64_t length =
        full_length + extra[axis] - sliding.window.padding_before[axis] - sliding.padding_after[axis];
    if (!asked.empty() || auto_pad.starts_with("SAME")) {
      length = checked_extent("an output size", asked.empty() ? given[axis] * stride : asked[axis], 1);
      sliding.pad_evenly(axis, full_length + extra[axis] - length, auto_pad == "SAME_UPPER");
    }
    shape.push_back(length);
    // No forward convolution has a longer image, and the rest is zeros.
    reached.push_back(std::min(length, full_length + stride - 1 - sliding.window.padding_before[axis]));
  }
  const kernels::Convolution transposed{kernels::Convolution::Pass::image_gradient, sliding.window, groups};
  const Value y = pad(convolve(transposed, {x, call[1]}, reached), scalar_like(x, 0), shape, Shape(x.rank()));
  return call.optional(2) ? y + along(call[2], 1, y.rank()) : y;
}

/// The kernel takes no bias in this direction.
Results conv_transpose(const Call& call) {
  return call.optional(2) ? in_float32<transposed_convolution>(call) : transposed_convolution(call);
}

Sliding slide_pool(const Call& call) {
  return slide(call, spatial_shape(call[0]), call.integers("kernel_shape"));
}

/// Makes positions within a plane into positions within the whole tensor.
Value whole_positions(const Call& call, Value within_plane) {
  const Shape plane = spatial_shape(call[0]);
  const std::int64_t count = element_count(plane);
  if (call.flag("storage_order")) {
    Axes backwards = all_axes(call[0]);
    backwards.resize(plane.size());
    std::ranges::reverse(backwards);
    const Value column_major =
        transpose(reshape(iota(call.builder, count), {plane.rbegin(), plane.rend()}), backwards);
    within_plane = gather(reshape(column_major, {count}), within_plane, 0);
  }
  const Shape planes = joined(sizes(call[0], 0, 2), Shape(plane.size(), 1));
  return within_plane + reshape(iota(call.builder, element_count(planes)) * count, planes);
}

Results max_pool(const Call& call) {
  const Sliding sliding = slide_pool(call);
  const Value image = is_floating(call[0].element()) ? call[0] : as_floating(call[0]);
  const Value y = cast(pool({PoolKind::maximum, sliding.window}, image, sliding.output), call[0].element());
  if (call.output_count == 1) return y;
  return {
      y, whole_positions(call, pool({PoolKind::position_of_maximum, sliding.window}, image, sliding.output))};
}

/// How many elements each window averages.
Value window_counts(const Call& call, Sliding sliding) {
  Shape counted = spatial_shape(call[0]);
  bool all_whole = true;
  for (std::size_t axis = 0; axis < counted.size(); ++axis) {
    std::int64_t& before = sliding.window.padding_before[axis];
    if (call.flag("count_include_pad"))
      counted[axis] += std::exchange(before, 0) + sliding.padding_after[axis];
    all_whole =
        all_whole && before == 0 &&
        (sliding.output[axis] - 1) * sliding.window.strides[axis] + sliding.reach(axis) <= counted[axis];
  }
  if (all_whole) return scalar_like(call[0], static_cast<double>(element_count(sliding.window.size)));
  const Value ones = full(call.builder, {call[0].element(), joined({1, 1}, counted)}, 1);
  return pool({PoolKind::sum, sliding.window}, ones, sliding.output);
}

Results average_pool(const Call& call) {
  const Sliding sliding = slide_pool(call);
  return pool({PoolKind::sum, sliding.window}, call[0], sliding.output) / window_counts(call, sliding);
}

Results lp_pool(const Call& call) {
  const Sliding sliding = slide_pool(call);
  const auto p = static_cast<double>(call.integer("p", 2));
  return power(pool({PoolKind::sum, sliding.window}, power(abs(call[0]), p), sliding.output), 1 / p);
}

Results max_unpool(const Call& call) {
  const Value x = call[0];
  const Shape pooled = spatial_shape(x);
  const Sliding sliding = sliding_as_written(call, call.integers("kernel_shape"), pooled.size());
  Shape shape = sizes(x, 0, 2);
  for (std::size_t axis = 0; axis < pooled.size(); ++axis) {
    shape.push_back((checked_extent("an image's size", pooled[axis], 1) - 1) * sliding.window.strides[axis] +
                    sliding.reach(axis) - sliding.window.padding_before[axis] - sliding.padding_after[axis]);
  }
  if (call.optional(2) && integers_of(call[2]) != shape) {
    refuse("runtimes disagree on what the indices mean for an output_shape other than {}", to_string(shape));
  }
  const Value zeros = full(call.builder, {x.element(), {element_count(shape)}}, 0);
  return reshape(
      scatter_elements(zeros, reshape(call[1], {x.count()}), reshape(x, {x.count()}), 0, Reduction::replace),
      shape);
}

/// Adds each tap of each window to its pixel. The padding goes to one more, which is then dropped.
Results col2im(const Call& call) {
  const Value x = call[0];
  require_rank(x, 3, 3);
  const Shape image = integers_of(call[1]);
  const Shape window = integers_of(call[2]);
  if (image.empty() || std::ssize(image) > rank_max / 2)
    refuse("an image cannot have the shape {}", to_string(image));
  const std::vector<Value> coordinates = tap_coordinates(call, image, window);
  Value pixels = scalar(call.builder, ElementType::int64, 0);
  Value is_inside = scalar(call.builder, ElementType::boolean, 1);
  for (std::size_t axis = 0; axis < image.size(); ++axis) {
    pixels = pixels * image[axis] + coordinates[axis];
    is_inside = is_inside & less_equal(0, coordinates[axis]) & less(coordinates[axis], image[axis]);
  }
  const std::int64_t plane = element_count(image);
  const Shape planes{x.size(0), x.size(1) / element_count(window)};
  const Value targets =
      reshape(select(is_inside, pixels, scalar_like(pixels, static_cast<double>(plane))), {pixels.count()});
  const Value sums =
      scatter_elements(full(call.builder, {x.element(), joined(planes, {plane + 1})}, 0), targets,
                       reshape(x, joined(planes, {pixels.count()})), 2, Reduction::sum);
  return reshape(slice(sums, 2, 0, plane), joined(planes, image));
}

constexpr Operator window_table[] = {
    {"AveragePool", in_float32<average_pool>, TROUPE_WINDOW_ATTRIBUTES " ceil_mode count_include_pad"},
    {"Col2Im", in_float32<col2im>, "dilations pads strides"},
    {"Conv", conv, TROUPE_WINDOW_ATTRIBUTES " group"},
    {"ConvTranspose", conv_transpose, TROUPE_WINDOW_ATTRIBUTES " group output_padding output_shape"},
    {"LpPool", in_float32<lp_pool>, TROUPE_WINDOW_ATTRIBUTES " ceil_mode p"},
    {"MaxPool", max_pool, TROUPE_WINDOW_ATTRIBUTES " ceil_mode storage_order"},
    {"MaxUnpool", max_unpool, "kernel_shape pads strides"},
};

}  // namespace

Value convolution_of(const Call& call, Value image, Value weights, std::optional<Value> bias) {
  const Sliding sliding = slide(call, spatial_shape(image), spatial_shape(weights));
  std::vector inputs{image, weights};
  if (bias) inputs.push_back(*bias);
  return convolve({.window = sliding.window, .groups = call.integer("group", 1)}, inputs,
                  joined({image.size(0), weights.size(0)}, sliding.output));
}

std::vector<Value> tap_coordinates(const Call& call, const Shape& image, const Shape& window) {
  const Sliding sliding = slide(call, image, window);
  const Shape shape = joined(window, sliding.output);
  const auto steps = [&](std::int64_t axis) {
    return along(iota(call.builder, shape[axis]), axis, std::ssize(shape));
  };
  std::vector<Value> coordinates;
  for (std::int64_t axis = 0; axis < std::ssize(image); ++axis) {
    const Value starts =
        steps(std::ssize(image) + axis) * sliding.window.strides[axis] - sliding.window.padding_before[axis];
    coordinates.push_back(broadcast_to(starts + steps(axis) * sliding.window.dilations[axis], shape));
  }
  return coordinates;
}

std::span<const Operator> window_operators() { return window_table; }

}  // namespace troupe::graph::importer
