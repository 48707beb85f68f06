// Operators that sample an image within regions that are tensors themselves.

#include <array>
#include <cmath>

#include "graph/onnx/operators.h"
#include "graph/onnx/operators/windows.h"

namespace troupe::graph::importer {
namespace {

/// One of the two pixels between which a coordinate lies along an axis.
struct Neighbour {
  Value pixel;
  Value weight;
};

using Neighbours = std::array<Neighbour, 2>;

/// Pixels beyond the image have no weight.
Neighbours neighbours_of(Value coordinates, std::int64_t size) {
  const Value low = floor(coordinates);
  const auto within = [&](Value pixel, Value weight) {
    const Value is_inside = less_equal(0, pixel) & less(pixel, size);
    return Neighbour{cast(only_where(is_inside, pixel), ElementType::int64), only_where(is_inside, weight)};
  };
  return {within(low, 1 - (coordinates - low)), within(low + 1, coordinates - low)};
}

/// Joins the four weighted pixels around each point. `pixels_at` takes their positions in a plane.
Value bilinear(const Neighbours& rows, const Neighbours& columns, std::int64_t width, BinaryFunction join,
               const std::function<Value(Value)>& pixels_at) {
  std::optional<Value> total;
  for (const Neighbour& row : rows) {
    for (const Neighbour& column : columns) {
      const Value term = pixels_at(row.pixel * width + column.pixel) * (row.weight * column.weight);
      total = total ? binary(join, *total, term) : term;
    }
  }
  return *total;
}

/// Where the bins of each region are sampled along one axis, as [regions, bins, samples].
struct BinSamples {
  Value coordinates;
  Value counts;   ///< Of the samples in each bin of a region.
  Value is_used;  ///< A region may have fewer than the largest.

  /// `side` is 0 for x and 1 for y.
  static BinSamples of(const Call& call, std::int64_t side, std::int64_t bins) {
    const bool shifts =
        call.text("coordinate_transformation_mode", call.opset < 16 ? "" : "half_pixel") == "half_pixel";
    const auto edge = [&](std::int64_t column) {
      return unsqueeze(slice(call[1], 1, column, 1), 2) * call.real("spatial_scale", 1) - (shifts ? 0.5 : 0);
    };
    const Value start = edge(side);
    const Value extent = edge(side + 2) - start;
    const Value bin = (shifts ? extent : maximum(extent, 1)) / bins;
    const std::int64_t ratio = call.integer("sampling_ratio", 0);
    const Value counts =
        ratio > 0 ? scalar_like(bin, static_cast<double>(ratio)) : unary(UnaryFunction::ceil, bin);
    const std::int64_t most =
        ratio > 0 ? ratio : integer_of(maximum(reduce(Reduction::maximum, counts, {0}), 1), 2);
    const Value samples = iota(call.builder, checked_extent("the samples in a bin", most, 1), bin.element());
    const Value firsts = start + unsqueeze(iota(call.builder, bins, bin.element()), 1) * bin;
    const Value coordinates = firsts + (samples + 0.5) * bin / maximum(counts, 1);
    return {coordinates, counts, broadcast_to(less(samples, counts), coordinates.shape())};
  }

  /// Within a pixel of the image, a sample takes the value of its border.
  Neighbours neighbours(std::int64_t size, const Shape& shape) const {
    const Value is_near = is_used & less_equal(-1, coordinates) & less_equal(coordinates, size);
    return neighbours_of(
        reshape(select(is_near, minimum(relu(coordinates), size - 1), scalar_like(coordinates, -2)), shape),
        size);
  }
};

Results roi_align(const Call& call) {
  const Value image = call[0];
  require_rank(image, 4, 4);
  require_rank(call[1], 2, 2);
  const std::int64_t regions = call[1].size(0);
  const std::int64_t height = checked_extent("output_height", call.integer("output_height", 1), 1);
  const std::int64_t width = checked_extent("output_width", call.integer("output_width", 1), 1);
  const Shape shape{regions, image.size(1), height, width};
  if (regions == 0) return full(call.builder, {image.element(), shape}, 0);

  // All below is [regions, bins down, samples, bins across, samples, channels].
  const BinSamples down = BinSamples::of(call, 1, height);
  const BinSamples across = BinSamples::of(call, 0, width);
  const Shape rows = joined(down.coordinates.shape(), {1, 1, 1});
  const Shape columns{regions, 1, 1, width, across.coordinates.size(2), 1};
  const std::int64_t plane = image.size(2) * image.size(3);
  const Value pixels = flatten(move_axis(image, 1, 3), 3);
  const Value starts = along(gather(iota(call.builder, image.size(0)) * plane, call[2], 0), 0, 6);
  const bool averages = call.text("mode", "avg") == "avg";
  const Value samples =
      bilinear(down.neighbours(image.size(2), rows), across.neighbours(image.size(3), columns), image.size(3),
               averages ? BinaryFunction::add : BinaryFunction::maximum,
               [&](Value places) { return gather(pixels, squeeze(starts + places, 5), 0); });

  const Value counts = along(down.counts * across.counts, 0, 6);
  const Value is_used = reshape(down.is_used, rows) & reshape(across.is_used, columns);
  const Value pooled =
      averages ? sum(samples, {2, 4}) / maximum(counts, 1)
               : only_where(less(0, counts),
                            reduce(Reduction::maximum,
                                   select(is_used, samples, scalar_like(samples, -INFINITY)), {2, 4}));
  return move_axis(reshape(pooled, {regions, height, width, shape[1]}), 3, 1);
}

/// Samples each window where its offsets say, and multiplies as a convolution does.
Results deform_conv(const Call& call) {
  const Value image = call[0];
  const Value weights = call[1];
  require_rank(image, 4, 4);
  require_rank(weights, 4, 4);
  const std::int64_t batch = image.size(0);
  const std::int64_t groups = checked_extent("group", call.integer("group", 1), 1);
  const std::int64_t offset_groups = checked_extent("offset_group", call.integer("offset_group", 1), 1);
  const std::vector<Value> taps = tap_coordinates(call, sizes(image, 2, 4), sizes(weights, 2, 4));
  const Shape spots = sizes(taps[0], 2, 4);

  // All below is [batch, offset groups, channels in each, taps * spots].
  const Value offsets =
      reshape(call[2], {batch, offset_groups, weights.size(2), weights.size(3), 2, spots[0], spots[1]});
  const Shape points{batch, offset_groups, 1, taps[0].count()};
  const auto neighbours = [&](std::int64_t axis) {
    const Value moved = squeeze(slice(offsets, 4, axis, 1), 4) + cast(taps[axis], offsets.element());
    return neighbours_of(reshape(moved, points), image.size(2 + axis));
  };
  const Value planes =
      reshape(image, {batch, offset_groups, image.size(1) / offset_groups, image.size(2) * image.size(3)});
  Value samples = bilinear(neighbours(0), neighbours(1), image.size(3), BinaryFunction::add,
                           [&](Value places) { return gather_elements(planes, places, 3); });
  if (call.optional(4)) samples = samples * reshape(call[4], points);

  const std::int64_t depth = element_count(sizes(weights, 1, 4));
  const Value product = matmul(reshape(weights, {groups, weights.size(0) / groups, depth}),
                               reshape(samples, {batch, groups, depth, element_count(spots)}));
  const Value y = reshape(product, joined({batch, weights.size(0)}, spots));
  return call.optional(3) ? y + along(call[3], 1, 4) : y;
}

constexpr Operator region_table[] = {
    {"DeformConv", in_float32<deform_conv>, "dilations group kernel_shape offset_group pads strides"},
    {"RoiAlign", in_float32<roi_align>,
     "coordinate_transformation_mode=half_pixel|output_half_pixel mode=avg|max output_height output_width "
     "sampling_ratio spatial_scale",
     1},
};

}  // namespace

std::span<const Operator> region_operators() { return region_table; }

}  // namespace troupe::graph::importer
