// Operators that read an image between its pixels.

#include <algorithm>
#include <cmath>

#include "base/elements.h"
#include "graph/onnx/operators.h"
#include "graph/onnx/operators/integers.h"

namespace troupe::graph::importer {
namespace {

/// Keys' cubic filter, within one pixel of its centre and between one and two.
template <class Number>
Number cubic_near(Number distance, double a) {
  return ((a + 2) * distance - (a + 3)) * distance * distance + 1.0;
}

template <class Number>
Number cubic_far(Number distance, double a) {
  return (((distance - 5.0) * distance + 8.0) * distance - 4.0) * a;
}

// Resize works on one axis at a time, with positions and weights that are known beforehand.

/// Of an axis: its pixels, times the taps of each.
constexpr std::int64_t resize_entries_max = std::int64_t{1} << 24;

/// Of the filter. Each tap is a few nodes.
constexpr double resize_radius_max = 4096;

struct AxisResize {
  std::int64_t axis = 0;
  std::int64_t from = 0;
  std::int64_t to = 0;
  double scale = 1;
  double crop_start = 0;
  double crop_end = 1;
};

std::string transformation_of(const Call& call) {
  return call.text("coordinate_transformation_mode", call.opset < 11 ? "asymmetric" : "half_pixel");
}

/// Where in the input each output pixel lies.
std::vector<double> source_coordinates(const Call& call, const AxisResize& resizing) {
  const std::string mode = transformation_of(call);
  const auto from = static_cast<double>(resizing.from);
  const auto to = static_cast<double>(resizing.to);
  const auto coordinate = [&](double x) {
    if (mode == "asymmetric") return x / resizing.scale;
    if (mode == "align_corners") return to == 1 ? 0 : x * (from - 1) / (to - 1);
    if (mode == "tf_crop_and_resize") {
      const double fraction = to == 1 ? 0.5 : x / (to - 1);
      return std::lerp(resizing.crop_start, resizing.crop_end, fraction) * (from - 1);
    }
    if (mode == "tf_half_pixel_for_nn") return (x + 0.5) / resizing.scale;
    if (mode == "pytorch_half_pixel" && to == 1) return 0.0;
    const double margin = mode == "half_pixel_symmetric" ? (from - to / resizing.scale) / 2 : 0;
    return margin + (x + 0.5) / resizing.scale - 0.5;
  };
  if (resizing.to > resize_entries_max)
    refuse("it can resize an axis to at most {}, not {}", resize_entries_max, resizing.to);
  std::vector<double> coordinates(resizing.to);
  for (double x = 0; double& entry : coordinates) entry = coordinate(x++);
  return coordinates;
}

std::int64_t pixel_at(double position, const AxisResize& resizing) {
  return static_cast<std::int64_t>(std::fmin(std::fmax(position, 0), static_cast<double>(resizing.from - 1)));
}

Value resize_nearest(const Call& call, Value x, const AxisResize& resizing,
                     const std::vector<double>& coordinates) {
  const char* fallback = call.opset >= 11 ? "round_prefer_floor" : resizing.scale < 1 ? "ceil" : "floor";
  const std::string mode = call.text("nearest_mode", fallback);
  const std::int64_t factor = resizing.to / resizing.from;
  bool repeats = resizing.to % resizing.from == 0;
  Shape pixels;
  for (const double exact : coordinates) {
    // Exporters and other runtimes work in float32, where 3 * (1 / 0.3F) is 10.
    const double position = static_cast<float>(exact);
    pixels.push_back(pixel_at(mode == "floor"               ? std::floor(position)
                              : mode == "ceil"              ? std::ceil(position)
                              : mode == "round_prefer_ceil" ? std::floor(position + 0.5)
                                                            : std::ceil(position - 0.5),
                              resizing));
    repeats = repeats && pixels.back() == (std::ssize(pixels) - 1) / factor;
  }
  if (!repeats) return gather(x, list_of(call.builder, pixels), resizing.axis);
  const Shape before = sizes(x, 0, resizing.axis);
  const Shape after = sizes(x, resizing.axis + 1, x.rank());
  const Value copies =
      broadcast_to(unsqueeze(x, resizing.axis + 1), joined(joined(before, {resizing.from, factor}), after));
  return reshape(copies, joined(joined(before, {resizing.to}), after));
}

Value resize_smoothly(const Call& call, Value x, const AxisResize& resizing,
                      const std::vector<double>& coordinates) {
  const bool cubic = call.text("mode", "") == "cubic";
  const double a = call.real("cubic_coeff_a", -0.75);
  const auto filter = [&](double distance) {
    if (!cubic) return std::max(1 - distance, 0.0);
    return distance <= 1 ? cubic_near(distance, a) : distance < 2 ? cubic_far(distance, a) : 0;
  };
  const double squeeze = call.flag("antialias") ? std::min(resizing.scale, 1.0) : 1;
  const double reach = std::ceil((cubic ? 2 : 1) / squeeze);
  const bool is_within_limits = reach >= 1 && reach <= resize_radius_max &&
                                2 * reach * static_cast<double>(resizing.to) <= resize_entries_max;
  if (!is_within_limits)
    refuse("resizing {} to {} would take too large a filter", resizing.from, resizing.to);
  const auto radius = static_cast<std::int64_t>(reach);
  const bool excludes_outside = call.flag("exclude_outside");

  std::vector<Shape> pixels(2 * radius);
  std::vector<std::vector<double>> weights(2 * radius);
  for (const double coordinate : coordinates) {
    double total = 0;
    for (std::int64_t tap = 0; tap < 2 * radius; ++tap) {
      const double position = std::floor(coordinate) + static_cast<double>(tap + 1 - radius);
      pixels[tap].push_back(pixel_at(position, resizing));
      const bool excluded = excludes_outside && static_cast<double>(pixels[tap].back()) != position;
      total += weights[tap].emplace_back(excluded ? 0 : filter(std::abs(position - coordinate) * squeeze));
    }
    for (std::vector<double>& tap : weights) tap.back() /= total;
  }
  const auto term = [&](std::int64_t tap) {
    return gather(x, list_of(call.builder, pixels[tap]), resizing.axis) *
           along(list_of(call.builder, weights[tap], x.element()), resizing.axis, x.rank());
  };
  Value result = term(0);
  for (std::int64_t tap = 1; tap < 2 * radius; ++tap) result = result + term(tap);
  return result;
}

/// The input at `position`, unless it is left out or empty.
std::vector<double> resize_setting(const Call& call, std::size_t position) {
  return call.optional(position) ? reals_of(call[position]) : std::vector<double>{};
}

void keep_aspect_ratio(const Call& call, std::vector<AxisResize>& resizings) {
  const std::string policy = call.text("keep_aspect_ratio_policy", "stretch");
  if (policy == "stretch") return;
  const auto [smallest, largest] = std::ranges::minmax(resizings, {}, &AxisResize::scale);
  for (AxisResize& resizing : resizings) {
    resizing.scale = policy == "not_larger" ? smallest.scale : largest.scale;
    resizing.to =
        checked_extent("a size", std::llround(resizing.scale * static_cast<double>(resizing.from)), 1);
  }
}

std::vector<AxisResize> resizings_of(const Call& call) {
  const Axes axes = call.has("axes") ? call.integers("axes") : all_axes(call[0]);
  const std::vector<double> scales =
      call.has("scales") ? call.reals("scales") : resize_setting(call, call.opset < 11 ? 1 : 2);
  const std::vector<double> lengths = resize_setting(call, 3);
  const bool crops = transformation_of(call) == "tf_crop_and_resize";
  const std::vector<double> region = crops ? resize_setting(call, 1) : std::vector<double>{};
  require_count(lengths.empty() ? "scales" : "sizes", lengths.empty() ? scales.size() : lengths.size(),
                axes.size());
  if (crops) require_count("roi", region.size(), 2 * axes.size());

  std::vector<AxisResize> resizings;
  for (std::size_t entry = 0; entry < axes.size(); ++entry) {
    AxisResize& resizing = resizings.emplace_back(AxisResize{normalize_axis(axes[entry], call[0].rank())});
    resizing.from = call[0].size(resizing.axis);
    const auto from = static_cast<double>(resizing.from);
    const double length = lengths.empty() ? static_cast<float>(from * scales[entry]) : lengths[entry];
    if (std::isnan(length) || length < 0 || length > extent_max || (from == 0 && length > 0)) {
      refuse("it cannot resize {} to {}", from, length);
    }
    if (call.opset <= 13 && length != std::floor(length) && transformation_of(call) == "align_corners") {
      refuse("runtimes disagree on align_corners for the size {} up to opset 13; export a later opset",
             length);
    }
    resizing.to = static_cast<std::int64_t>(length);
    resizing.scale = lengths.empty() ? scales[entry] : length / from;
    if (crops)
      std::tie(resizing.crop_start, resizing.crop_end) =
          std::pair{region[entry], region[axes.size() + entry]};
  }
  if (!lengths.empty()) keep_aspect_ratio(call, resizings);
  return resizings;
}

/// Whether each pixel of an axis comes from within the input, if any does not.
std::optional<Value> inside_crop(const Call& call, const AxisResize& resizing,
                                 const std::vector<double>& coordinates) {
  if (transformation_of(call) != "tf_crop_and_resize") return std::nullopt;
  const Value positions =
      along(list_of(call.builder, coordinates, ElementType::float32), resizing.axis, call[0].rank());
  return less_equal(0, positions) & less_equal(positions, resizing.from - 1);
}

Results resize(const Call& call) {
  const bool nearest = call.text("mode", "nearest") == "nearest";
  const ElementType element = call[0].element();
  Value x = call[0];
  std::optional<Value> inside;
  for (const AxisResize& resizing : resizings_of(call)) {
    if (resizing.to == 0) x = slice(x, resizing.axis, 0, 0);
    if (resizing.to == 0 || (resizing.scale == 1 && resizing.crop_start == 0 && resizing.crop_end == 1))
      continue;
    const std::vector<double> coordinates = source_coordinates(call, resizing);
    x = nearest ? resize_nearest(call, x, resizing, coordinates)
                : resize_smoothly(call, as_floating(x), resizing, coordinates);
    if (const auto within = inside_crop(call, resizing, coordinates))
      inside = inside ? *inside & *within : *within;
  }
  if (inside) {
    const Value outside = scalar(call.builder, ElementType::float64, call.real("extrapolation_value", 0));
    x = select(*inside, x, saturate(outside, x.element()));
  }
  const bool rounds = is_floating(x.element()) && !is_floating(element);
  return saturate(rounds ? unary(UnaryFunction::round, x) : x, element);
}

// GridSample's positions are a tensor, so its weights are formulas, and carry a gradient to the grid.

struct Tap {
  Value pixel;
  Value weight;
};

/// Brings coordinates within an axis, as the padding mode says.
Value fold_into(const Call& call, Value x, std::int64_t size) {
  if (call.text("padding_mode", "") == "reflection" && size > 1) {
    const double margin = call.flag("align_corners") ? 0 : 0.5;
    const double span = static_cast<double>(size) - 1 + 2 * margin;
    x = span - margin - abs(modulo(x + margin, 2 * span) - span);
  }
  return minimum(maximum(x, 0), size - 1);
}

std::vector<Tap> taps_along(const Call& call, Value normalized, std::int64_t size) {
  const std::string mode = call.text("mode", "linear");
  const bool pads_with_zeros = call.text("padding_mode", "zeros") == "zeros";
  Value x =
      call.flag("align_corners") ? (normalized + 1) / 2 * (size - 1) : ((normalized + 1) * size - 1) / 2;
  if (!pads_with_zeros && !mode.ends_with("cubic")) x = fold_into(call, x, size);
  const Value left = floor(x);
  const Value past = x - left;
  std::vector<Tap> taps{{left, 1 - past}, {left + 1, past}};
  if (mode == "nearest") taps = {{unary(UnaryFunction::round, x), scalar_like(x, 1)}};
  if (mode.ends_with("cubic")) {
    constexpr double a = -0.75;
    taps = {{left - 1, cubic_far(past + 1, a)},
            {left, cubic_near(past, a)},
            {left + 1, cubic_near(1 - past, a)},
            {left + 2, cubic_far(2 - past, a)}};
  }
  for (Tap& tap : taps) {
    const Value folded = fold_into(call, tap.pixel, size);
    if (pads_with_zeros) tap.weight = only_where(equal(folded, tap.pixel), tap.weight);
    tap.pixel = cast(folded, ElementType::int64);
  }
  return taps;
}

Results grid_sample(const Call& call) {
  const Value image = call[0];
  require_rank(image, 3, 5);
  require_rank(call[1], image.rank(), image.rank());
  const Shape points = sizes(call[1], 1, image.rank() - 1);
  const std::int64_t axes = std::ssize(points);
  const Value grid = reshape(widen(call[1]), {image.size(0), 1, element_count(points), axes});
  std::vector<Tap> corners{{scalar(call.builder, ElementType::int64, 0), scalar_like(grid, 1)}};
  for (std::int64_t axis = 0; axis < axes; ++axis) {
    const std::int64_t size = image.size(2 + axis);
    std::vector<Tap> refined;
    for (const Tap& tap : taps_along(call, squeeze(slice(grid, 3, axes - 1 - axis, 1), 3), size)) {
      for (const Tap& corner : corners)
        refined.push_back({corner.pixel * size + tap.pixel, corner.weight * tap.weight});
    }
    corners = std::move(refined);
  }
  const Value planes =
      reshape(image, {image.size(0), image.size(1), element_count(sizes(image, 2, image.rank()))});
  std::optional<Value> total;
  for (const Tap& corner : corners) {
    // The one nearest pixel has the weight 0 or 1, which any type holds.
    Value pixels = gather_elements(planes, corner.pixel, 2);
    if (corners.size() > 1 || image.element() == ElementType::boolean) pixels = as_floating(pixels);
    accumulate(total, pixels * cast(corner.weight, pixels.element()));
  }
  return reshape(saturate(*total, image.element()), joined(sizes(image, 0, 2), points));
}

Results affine_grid(const Call& call) {
  const Value theta = call[0];
  const Shape size = integers_of(call[1]);
  require_count("size", size.size(), theta.size(1) + 2);
  const Shape points(size.begin() + 2, size.end());
  const Shape column = joined(points, {1});
  std::vector<Value> coordinates;
  for (std::int64_t axis = std::ssize(points); axis-- > 0;) {
    const Value steps = iota(call.builder, points[axis], theta.element());
    const std::int64_t span =
        call.flag("align_corners") ? std::max<std::int64_t>(points[axis] - 1, 1) : points[axis];
    const Value centred = (steps * 2 - (points[axis] - 1)) / span;
    coordinates.push_back(broadcast_to(along(centred, axis, std::ssize(column)), column));
  }
  coordinates.push_back(full(call.builder, {theta.element(), column}, 1));
  const Value grid = matmul(flatten(concat(coordinates, -1), -1), swap_axes(theta, 1, 2));
  return reshape(grid, joined(joined({theta.size(0)}, points), {theta.size(1)}));
}

constexpr Operator resampling_table[] = {
    {"AffineGrid", in_float32<affine_grid>, "align_corners"},
    {"GridSample", grid_sample,
     "align_corners mode=nearest|linear|bilinear|cubic|bicubic padding_mode=zeros|border|reflection"},
    {"Resize", resize,
     "antialias axes cubic_coeff_a exclude_outside extrapolation_value mode=nearest|linear|cubic "
     "keep_aspect_ratio_policy=stretch|not_larger|not_smaller "
     "nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil "
     "coordinate_transformation_mode=half_pixel|half_pixel_symmetric|pytorch_half_pixel|align_corners|"
     "asymmetric|tf_half_pixel_for_nn|tf_crop_and_resize",
     1},
    {"Upsample", resize, "mode=nearest|linear|bilinear scales", 1},
};

}  // namespace

std::span<const Operator> resampling_operators() { return resampling_table; }

}  // namespace troupe::graph::importer
