#pragma once

#include "kernels/portable/work.h"

namespace troupe::kernels::portable {

/// A team takes a line's boxes in turn, and shares out the comparisons with those that it has kept. Each
/// entry of that list is written and read by one member alone, so the team needs no barrier.
struct SuppressWork {
  static constexpr Form form = Form::rows;
  static constexpr Types types = Types::none;

  float threshold;
  Offsets<3> box_strides;
  std::int64_t count_stride;
  std::int64_t length;
  std::int64_t kept_max;

  template <class, class Team>
  TROUPE_HOST_DEVICE void row(const Team& team, const Buffers& buffers, std::int64_t line) const {
    const auto box_at = [&](std::int64_t position) {
      const float* first = &at<float>(buffers.inputs[0], line * box_strides[0] + position * box_strides[1]);
      return Box{first[0], first[box_strides[2]], first[2 * box_strides[2]], first[3 * box_strides[2]]};
    };
    std::int64_t* kept = &at<std::int64_t>(buffers.output, line * kept_max);
    team.each(kept_max, [&](std::int64_t entry) { kept[entry] = -1; });

    const std::int64_t count = smaller(at<std::int64_t>(buffers.inputs[1], line * count_stride), length);
    for (std::int64_t position = 0, kept_count = 0; position < count && kept_count < kept_max; ++position) {
      const Box box = box_at(position);
      const auto overlaps = [&](std::int64_t entry) {
        return box.overlaps(box_at(kept[entry]), threshold) ? 1 : 0;
      };
      if (sum_over<int>(team, kept_count, overlaps) > 0) continue;
      ++kept_count;
      team.each(kept_count, [&](std::int64_t entry) {
        if (entry == kept_count - 1) kept[entry] = position;
      });
    }
  }

 private:
  struct Box {
    float top;
    float left;
    float bottom;
    float right;

    TROUPE_HOST_DEVICE float area() const { return (bottom - top) * (right - left); }

    TROUPE_HOST_DEVICE bool overlaps(const Box& other, float most) const {
      if (bottom <= other.top || other.bottom <= top || right <= other.left || other.right <= left)
        return false;
      const float shared = Box{std::fmax(top, other.top), std::fmax(left, other.left),
                               std::fmin(bottom, other.bottom), std::fmin(right, other.right)}
                               .area();
      return shared > 0 && shared / (area() + other.area() - shared) > most;
    }
  };
};

}  // namespace troupe::kernels::portable
