#include "kernels/host/packing.h"

#include <algorithm>
#include <vector>

#include "kernels/host/blocks.h"

namespace troupe::kernels::host {
namespace {

/// No plan counts the copy of a slab, so it must be small: 16 MiB.
constexpr std::int64_t slab_floats_max = std::int64_t{4} << 20;

Matrix matrix_at(float* data, std::int64_t row_stride, std::int64_t column_stride) {
  return {reinterpret_cast<std::byte*>(data), ElementType::float32, row_stride, column_stride};
}

/// A block's first float in either order, from the start of its slab.
struct BlockPlaces {
  BlockSize size;
  std::int64_t plain = 0;
  std::int64_t packed = 0;
};

}  // namespace

Packing::Packing(std::int64_t depth, std::int64_t columns, bool by_rows)
    : depth_(depth),
      columns_(columns),
      by_rows_(by_rows),
      part_(BlockSize::of(depth, columns).depth),
      slab_depth_(by_rows ? std::min(part_, depth) : depth),
      slab_columns_(by_rows ? columns : std::min(group_columns, columns)) {}

std::optional<Packing> Packing::of(const Call& call) {
  if (call.routine || !std::holds_alternative<MatMul>(call.primitive)) return std::nullopt;
  const auto& [element, shape, strides, is_aligned] = call.inputs[1];
  const std::size_t row_axis = shape.size() - 2;
  const std::int64_t depth = shape[row_axis];
  const std::int64_t columns = shape.back();
  if (element != ElementType::float32 || depth == 0 || element_count(call.output.shape) == 0 ||
      columns < best_vectors().tile_columns) {
    return std::nullopt;
  }
  for (std::size_t axis = 0; axis < row_axis; ++axis) {
    if (shape[axis] > 1 && strides[axis] != 0) return std::nullopt;
  }
  const bool by_rows = strides[row_axis] == columns && strides.back() == 1;
  if (!by_rows && (strides[row_axis] != 1 || strides.back() != depth)) return std::nullopt;
  const Packing packing{depth, columns, by_rows};
  if (packing.slab_depth_ * packing.slab_columns_ > slab_floats_max) return std::nullopt;
  return packing;
}

std::int64_t Packing::offset_of(std::int64_t depth, std::int64_t column) const {
  const std::int64_t group = column - column % slab_columns_;
  return group * depth_ + depth * std::min(slab_columns_, columns_ - group) +
         (column - group) * std::min(part_, depth_ - depth);
}

/// Calls `move(the slab's copy, the slab, places)` for each block.
template <class Move>
void Packing::rearrange(std::byte* matrix, const Move& move) const {
  std::vector<float> copy;
  for (std::int64_t column = 0; column < columns_; column += slab_columns_) {
    const std::int64_t columns = std::min(slab_columns_, columns_ - column);
    for (std::int64_t first = 0; first < depth_; first += slab_depth_) {
      const std::int64_t depth = std::min(slab_depth_, depth_ - first);
      float* slab = floats(matrix) + offset_of(first, column);
      copy.assign(slab, slab + depth * columns);
      for (std::int64_t done = 0; done < depth; done += part_)
        move(copy.data(), slab, BlockPlaces{{std::min(part_, depth - done), columns}, done, done * columns});
    }
  }
}

void Packing::pack(std::byte* matrix) const {
  const Vectors& vectors = best_vectors();
  rearrange(matrix, [&](float* copy, float* slab, const BlockPlaces& block) {
    const auto [depth, columns] = block.size;
    const Matrix plain = matrix_at(copy + block.plain, by_rows_ ? columns_ : 1, by_rows_ ? 1 : depth_);
    const std::int64_t rest = columns % vectors.tile_columns;
    pack_panels(vectors, plain, {depth, columns - rest}, slab + block.packed);
    if (rest == 0) return;
    host::unpack(vectors, plain.from(0, columns - rest), depth, rest,
                 slab + block.packed + depth * (columns - rest), rest);
  });
}

void Packing::unpack(std::byte* matrix) const {
  const Vectors& vectors = best_vectors();
  rearrange(matrix, [&](float* copy, float* slab, const BlockPlaces& block) {
    const auto [depth, columns] = block.size;
    for (std::int64_t column = 0; column < columns; column += vectors.tile_columns) {
      const std::int64_t width = std::min(vectors.tile_columns, columns - column);
      float* panel = copy + block.packed + column * depth;
      if (by_rows_) {
        host::unpack(vectors, matrix_at(panel, width, 1), depth, width, slab + column, columns_);
      } else {
        vectors.transpose(panel, width, depth, width, slab + block.plain + column * depth_, depth_);
      }
    }
  });
}

}  // namespace troupe::kernels::host
