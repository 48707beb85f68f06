#include "graph/layout.h"

#include "base/elements.h"

namespace troupe::graph {
namespace {

/// Each run of axes that is contiguous in itself can be split anew; sizes cannot straddle two runs.
std::optional<Strides> reshaped_strides(const kernels::Operand& from, const Shape& shape) {
  if (is_dense(from.shape, from.strides)) return dense_strides(shape);
  Strides strides(shape.size());
  std::size_t source = from.shape.size();
  std::int64_t stride = 1;
  std::int64_t left_in_run = 1;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    while (left_in_run % shape[axis] != 0) {
      if (from.shape[--source] == 1) continue;
      if (left_in_run == 1) stride = from.strides[source];
      if (from.strides[source] != stride * left_in_run) return std::nullopt;
      left_in_run *= from.shape[source];
    }
    strides[axis] = stride;
    stride *= shape[axis];
    left_in_run /= shape[axis];
  }
  return strides;
}

}  // namespace

std::size_t Layout::offset_bytes() const { return offset * byte_width(operand.element); }

std::optional<Layout> view_layout(const Node& view, const Layout& input) {
  const kernels::Operand& from = input.operand;
  const Shape& shape = view.type.shape;
  if (element_count(shape) == 0) return Layout::dense(view.type);

  Layout layout{{from.element, shape, from.strides, from.is_aligned}, input.offset};
  Strides& strides = layout.operand.strides;
  if (view.as<Reshape>()) {
    auto reshaped = reshaped_strides(from, shape);
    if (!reshaped) return std::nullopt;
    strides = *std::move(reshaped);
    return layout;
  }
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (const auto* transpose = view.as<Transpose>()) {
      strides[axis] = from.strides[transpose->permutation[axis]];
    } else if (const auto* slice = view.as<Slice>()) {
      layout.offset += slice->start[axis] * from.strides[axis];
      if (shape[axis] > 1) strides[axis] *= slice->step[axis];
    } else if (from.shape[axis] != shape[axis]) {
      strides[axis] = 0;
    }
  }
  layout.operand.is_aligned = layout.offset_bytes() % kernels::vector_alignment == 0;
  return layout;
}

}  // namespace troupe::graph
