#include "kernels/portable/walk.h"

#include "base/errors.h"

namespace troupe::kernels::portable {

Layout collapse(const Layout& layout) {
  const std::size_t tensors = layout.strides.size();
  const std::int64_t count = element_count(layout.shape);
  if (count <= 1) return {{count}, std::vector<Strides>(tensors, Strides{1})};

  Layout merged{{}, std::vector<Strides>(tensors)};
  for (std::size_t axis = 0; axis < layout.shape.size(); ++axis) {
    const std::int64_t size = layout.shape[axis];
    if (size == 1) continue;
    bool continues = !merged.shape.empty();
    for (std::size_t tensor = 0; continues && tensor < tensors; ++tensor) {
      continues = merged.strides[tensor].back() == layout.strides[tensor][axis] * size;
    }
    if (!continues) {
      merged.shape.push_back(1);
      for (Strides& strides : merged.strides) strides.push_back(0);
    }
    merged.shape.back() *= size;
    for (std::size_t tensor = 0; tensor < tensors; ++tensor) {
      merged.strides[tensor].back() = layout.strides[tensor][axis];
    }
  }
  if (merged.shape.size() > rank_max) {
    refuse("a view of shape {} has {} axes that cannot be merged, and kernels take at most {}",
           to_string(layout.shape), merged.shape.size(), rank_max);
  }
  return merged;
}

std::vector<std::int64_t> with_axis(std::vector<std::int64_t> values, std::int64_t axis, std::int64_t value) {
  values.at(axis) = value;
  return values;
}

}  // namespace troupe::kernels::portable
