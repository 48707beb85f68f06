#include "io/fortran_order.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "base/elements.h"
#include "base/shapes.h"
#include "io/sources.h"

namespace troupe::io {
namespace {

/// A box within an array.
struct Tile {
  Shape origin;
  Shape extents;
};

Shape reversed(const Shape& shape) { return {shape.rbegin(), shape.rend()}; }

/// Steps through the first `rank` axes of `extents` in row-major order. Returns false after the last index.
bool advance_index(Shape& index, const Shape& extents, std::size_t rank) {
  for (std::size_t axis = rank; axis-- > 0; index[axis] = 0) {
    if (++index[axis] < extents[axis]) return true;
  }
  return false;
}

std::int64_t place_of(const Shape& index, const Strides& strides) {
  return std::inner_product(index.begin(), index.end(), strides.begin(), std::int64_t{0});
}

/// Extents that give long runs of neighbours in both orders, and at most a million elements.
Shape tile_extents(const Shape& shape) {
  constexpr std::int64_t run = 1024;
  Shape extents(shape.size(), 1);
  std::int64_t leading = run;
  std::int64_t trailing = run;
  const auto grow = [&](std::size_t axis, std::int64_t& wanted) {
    const std::int64_t extent = std::min(shape[axis], wanted);
    extents[axis] = std::max(extents[axis], extent);
    wanted /= extent;
  };
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    grow(axis, leading);
    grow(shape.size() - 1 - axis, trailing);
  }
  return extents;
}

/// Cuts `bytes`, the tile stored densely, into the runs that are contiguous in a row-major array of `shape`,
/// and calls `visit` with each and its byte offset there.
void for_each_run(const Shape& shape, const Tile& tile, std::span<std::byte> bytes,
                  const memory::ByteSource& visit) {
  std::size_t outer = shape.size() - 1;
  while (outer > 0 && tile.extents[outer] == shape[outer]) --outer;
  const std::size_t width = bytes.size() / element_count(tile.extents);
  const std::size_t run_bytes = width * element_count(std::span{tile.extents}.subspan(outer));
  const Strides strides = dense_strides(shape);
  Shape index(shape.size());
  do {
    visit(width * (place_of(tile.origin, strides) + place_of(index, strides)), bytes.first(run_bytes));
    bytes = bytes.subspan(run_bytes);
  } while (advance_index(index, tile.extents, outer));
}

void transpose_tile(const Shape& extents, std::size_t width, const std::byte* from, std::byte* to) {
  const Strides strides = reversed(dense_strides(reversed(extents)));
  Shape index(extents.size());
  do {
    const std::byte* element = from + width * place_of(index, strides);
    for (std::int64_t column = 0; column < extents.back(); ++column, to += width) {
      std::memcpy(to, element + width * column * strides.back(), width);
    }
  } while (advance_index(index, extents, extents.size() - 1));
}

memory::ByteSource transposed_copy(const Shape& shape, std::size_t width, const memory::ByteSource& source) {
  const auto copy = std::make_shared<const ScratchFile>();
  const Shape extents = tile_extents(shape);
  Shape tile_counts(shape.size());
  std::ranges::transform(shape, extents, tile_counts.begin(), divide_up<std::int64_t>);
  std::vector<std::byte> from;
  std::vector<std::byte> to;
  Shape index(shape.size());
  do {
    Tile tile;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      tile.origin.push_back(index[axis] * extents[axis]);
      tile.extents.push_back(std::min(extents[axis], shape[axis] - tile.origin[axis]));
    }
    from.resize(width * element_count(tile.extents));
    to.resize(from.size());
    for_each_run(reversed(shape), {reversed(tile.origin), reversed(tile.extents)}, from, source);
    transpose_tile(tile.extents, width, from.data(), to.data());
    for_each_run(shape, tile, to, std::bind_front(&ScratchFile::write, copy));
  } while (advance_index(index, tile_counts, shape.size()));
  return file_source(copy);
}

}  // namespace

memory::ByteSource from_fortran_order(const TensorType& type, memory::ByteSource source) {
  Shape shape = type.shape;
  std::erase(shape, 1);
  if (shape.size() < 2 || element_count(shape) == 0) return source;
  return deferred([shape, width = byte_width(type.element), source = std::move(source)] {
    return transposed_copy(shape, width, source);
  });
}

}  // namespace troupe::io
