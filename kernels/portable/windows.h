#pragma once

#include "kernels/portable/work.h"

namespace troupe::kernels::portable {

/// A place in a Volume: batch or feature, channel, and three spatial axes.
struct Place {
  std::int64_t of[5];
};

/// An image, weights or a result, with leading spatial axes of size 1 added to make three.
struct Volume {
  std::int64_t sizes[5];
  std::int64_t strides[5];

  TROUPE_HOST_DEVICE Place place(std::int64_t position) const {
    Place place;
    for (int axis = 4; axis > 0; --axis) place.of[axis] = peel(position, sizes[axis]);
    place.of[0] = position;
    return place;
  }

  TROUPE_HOST_DEVICE std::int64_t offset(const Place& place) const {
    std::int64_t offset = 0;
    for (int axis = 0; axis < 5; ++axis) offset += place.of[axis] * strides[axis];
    return offset;
  }
};

/// A window over three spatial axes, numbered as a Volume's.
struct Slide {
  std::int64_t size[5];
  std::int64_t strides[5];
  std::int64_t dilations[5];
  std::int64_t padding[5];
  Volume image;
  Volume result;

  /// Moves `pixel` to where a tap of a result's window lies. Returns false in the padding.
  TROUPE_HOST_DEVICE bool find_pixel(const Place& spot, const Place& tap, Place& pixel,
                                     int end_axis = 5) const {
    for (int axis = 2; axis < end_axis; ++axis) {
      pixel.of[axis] = spot.of[axis] * strides[axis] + tap.of[axis] * dilations[axis] - padding[axis];
      if (pixel.of[axis] < 0 || pixel.of[axis] >= image.sizes[axis]) return false;
    }
    return true;
  }

  /// Moves `spot` to the result whose window has that tap on the pixel. Returns false if there is none.
  TROUPE_HOST_DEVICE bool find_spot(const Place& pixel, const Place& tap, Place& spot) const {
    for (int axis = 2; axis < 5; ++axis) {
      spot.of[axis] = pixel.of[axis] + padding[axis] - tap.of[axis] * dilations[axis];
      if (spot.of[axis] < 0 || peel(spot.of[axis], strides[axis]) != 0) return false;
      if (spot.of[axis] >= result.sizes[axis]) return false;
    }
    return true;
  }

  template <class Visit>
  TROUPE_HOST_DEVICE void for_taps(Visit visit) const {
    for (std::int64_t z = 0; z < size[2]; ++z) {
      for (std::int64_t y = 0; y < size[3]; ++y) {
        for (std::int64_t x = 0; x < size[4]; ++x) visit(Place{{0, 0, z, y, x}});
      }
    }
  }
};

/// The forward pass, or the image's gradient. Both sum over a group's channels for each tap.
struct ConvolutionWork {
  static constexpr Form form = Form::items;
  static constexpr Types types = Types::floating;

  ElementType element;
  bool is_forward;
  bool has_bias;
  std::int64_t bias_stride;
  std::int64_t group_features;
  Slide slide;
  Volume weights;

  template <class T>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    const Volume& source = is_forward ? slide.image : slide.result;
    const Place here = (is_forward ? slide.result : slide.image).place(index);
    std::int64_t group = here.of[1];
    const std::int64_t member = peel(group, is_forward ? group_features : weights.sizes[1]);
    const std::int64_t depth = is_forward ? weights.sizes[1] : group_features;
    const std::int64_t weight_stride = weights.strides[is_forward ? 1 : 0];
    const std::int64_t filter =
        group * group_features * weights.strides[0] + member * weights.strides[is_forward ? 0 : 1];

    T total = has_bias ? load<T>(buffers.inputs[2], element, here.of[1] * bias_stride) : 0;
    slide.for_taps([&](const Place& tap) {
      Place there{{here.of[0], group * depth}};
      if (!(is_forward ? slide.find_pixel(here, tap, there) : slide.find_spot(here, tap, there))) return;
      const std::int64_t value = source.offset(there);
      const std::int64_t weight = filter + weights.offset(tap);
      total += sum_over<T>(SerialTeam{}, depth, [&](std::int64_t i) {
        return load<T>(buffers.inputs[0], element, value + i * source.strides[1]) *
               load<T>(buffers.inputs[1], element, weight + i * weight_stride);
      });
    });
    store(buffers.output, element, index, total);
  }
};

/// A row is one weight, summed over the batch and the result's places.
struct WeightGradientWork {
  static constexpr Form form = Form::rows;
  static constexpr Types types = Types::floating;

  ElementType element;
  std::int64_t group_features;
  std::int64_t length;
  Slide slide;
  Volume weights;

  template <class T, class Team>
  TROUPE_HOST_DEVICE void row(const Team& team, const Buffers& buffers, std::int64_t index) const {
    const Place tap = weights.place(index);
    const std::int64_t channel = tap.of[0] / group_features * weights.sizes[1] + tap.of[1];
    const T total = sum_over<T>(team, length, [&](std::int64_t i) {
      Place spot{{0, tap.of[0]}};
      for (int axis = 4; axis > 1; --axis) spot.of[axis] = peel(i, slide.result.sizes[axis]);
      spot.of[0] = i;
      Place pixel{{i, channel}};
      if (!slide.find_pixel(spot, tap, pixel)) return T(0);
      return load<T>(buffers.inputs[0], element, slide.image.offset(pixel)) *
             load<T>(buffers.inputs[1], element, slide.result.offset(spot));
    });
    team.each(1, [&](std::int64_t) { store(buffers.output, element, index, total); });
  }
};

/// A window that lies wholly in the padding gives the identity, and position 0.
struct PoolWork {
  static constexpr Form form = Form::items;
  static constexpr Types types = Types::all;

  Pool::Kind kind;
  ElementType element;
  Slide slide;

  template <class T>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    const Place spot = slide.result.place(index);
    T total = identity_of<T>(kind == Pool::Kind::sum ? Reduction::sum : Reduction::maximum, element);
    std::int64_t position = -1;
    slide.for_taps([&](const Place& tap) {
      Place pixel = spot;
      if (!slide.find_pixel(spot, tap, pixel)) return;
      const T value = load<T>(buffers.inputs[0], element, slide.image.offset(pixel));
      if (kind == Pool::Kind::sum) {
        total = plus(total, value);
      } else if (position < 0 || value > total || (is_nan(value) && !is_nan(total))) {
        total = value;
        position = (pixel.of[2] * slide.image.sizes[3] + pixel.of[3]) * slide.image.sizes[4] + pixel.of[4];
      }
    });
    if (kind == Pool::Kind::position_of_maximum) {
      at<std::int64_t>(buffers.output, index) = position < 0 ? 0 : position;
    } else {
      store(buffers.output, element, index, total);
    }
  }
};

}  // namespace troupe::kernels::portable
