#pragma once

#include <cstdint>
#include <vector>

#include "base/host_device.h"
#include "base/shapes.h"

namespace troupe::kernels::portable {

inline constexpr int rank_max = 12;

/// One shape, and how each of several tensors lies along it.
struct Layout {
  Shape shape;
  std::vector<Strides> strides;
};

/// The same elements in the same order over as few axes as possible, but at least one. Throws Refusal if more
/// than `rank_max` remain.
Layout collapse(const Layout& layout);

/// A shape or strides with another value for one axis.
std::vector<std::int64_t> with_axis(std::vector<std::int64_t> values, std::int64_t axis, std::int64_t value);

/// Divides `rest`, and returns the remainder. A GPU divides several times faster in 32 bits.
TROUPE_HOST_DEVICE inline std::int64_t peel(std::int64_t& rest, std::int64_t size) {
  const std::int64_t whole = rest;
  rest = (whole | size) >> 32 == 0 ? static_cast<std::uint32_t>(whole) / static_cast<std::uint32_t>(size)
                                   : whole / size;
  return whole - rest * size;
}

template <int Count>
struct Offsets {
  std::int64_t of[Count];

  TROUPE_HOST_DEVICE std::int64_t operator[](int tensor) const { return of[tensor]; }
};

/// Finds a row-major position of a shape in each of `Count` tensors.
template <int Count>
class Walk {
 public:
  Walk() = default;

  Walk(const Shape& shape, const std::vector<Strides>& strides) {
    const Layout layout = collapse({shape, strides});
    rank_ = static_cast<int>(layout.shape.size());
    for (int axis = 0; axis < rank_; ++axis) {
      sizes_[axis] = layout.shape[axis];
      for (int tensor = 0; tensor < Count; ++tensor) strides_[axis][tensor] = layout.strides[tensor][axis];
    }
  }

  TROUPE_HOST_DEVICE Offsets<Count> operator()(std::int64_t position) const {
    Offsets<Count> offsets{};
    for (int axis = rank_ - 1; axis > 0; --axis) {
      const std::int64_t index = peel(position, sizes_[axis]);
      for (int tensor = 0; tensor < Count; ++tensor) offsets.of[tensor] += index * strides_[axis][tensor];
    }
    for (int tensor = 0; tensor < Count; ++tensor) offsets.of[tensor] += position * strides_[0][tensor];
    return offsets;
  }

  int rank() const { return rank_; }

  /// Counted from the innermost axis, which is 0.
  TROUPE_HOST_DEVICE std::int64_t size(int from_end = 0) const { return sizes_[rank_ - 1 - from_end]; }
  TROUPE_HOST_DEVICE std::int64_t stride(int tensor, int from_end = 0) const {
    return strides_[rank_ - 1 - from_end][tensor];
  }

 private:
  int rank_ = 1;
  std::int64_t sizes_[rank_max]{};
  std::int64_t strides_[rank_max][Count]{};
};

}  // namespace troupe::kernels::portable
