#include "graph/onnx/equality.h"

#include <algorithm>
#include <cstring>

#include "base/elements.h"
#include "base/errors.h"

namespace troupe::graph::importer {
namespace {

/// Matrices are compared in squares of this side, which reads runs of some kilobytes from both.
constexpr std::int64_t tile_side = 1024;

/// Enough of a diagonal to tell matrices apart. Transposing keeps it.
constexpr std::int64_t fingerprint_elements = 16;

struct Tile {
  std::int64_t row = 0;
  std::int64_t column = 0;
  std::int64_t rows = 1;
  std::int64_t columns = 1;

  Tile transposed() const { return {column, row, columns, rows}; }
};

/// Any tensor but a matrix counts as one row.
Tile whole_tile(const io::StoredTensor& tensor) {
  const Shape& shape = tensor.type.shape;
  return shape.size() == 2 ? Tile{0, 0, shape[0], shape[1]} : Tile{0, 0, 1, element_count(shape)};
}

std::string read_tile(const io::StoredTensor& tensor, const Tile& tile) {
  const std::size_t width = byte_width(tensor.type.element);
  const std::size_t run = tile.columns * width;
  const std::int64_t stride = whole_tile(tensor).columns;
  std::string bytes(tile.rows * run, '\0');
  for (std::int64_t row = 0; row < tile.rows; ++row) {
    tensor.read(((tile.row + row) * stride + tile.column) * width,
                std::as_writable_bytes(std::span{bytes}.subspan(row * run, run)));
  }
  return bytes;
}

bool every_tile(const io::StoredTensor& tensor, const std::function<bool(const Tile&)>& holds) {
  const Tile whole = whole_tile(tensor);
  for (std::int64_t row = 0; row < whole.rows; row += tile_side) {
    for (std::int64_t column = 0; column < whole.columns; column += tile_side) {
      const Tile tile{row, column, std::min(tile_side, whole.rows - row),
                      std::min(tile_side, whole.columns - column)};
      if (!holds(tile)) return false;
    }
  }
  return true;
}

bool is_transposed_copy(const io::StoredTensor& copy, const io::StoredTensor& original) {
  const Shape& shape = original.type.shape;
  if (shape.size() != 2 || copy.type != TensorType{original.type.element, {shape[1], shape[0]}}) return false;
  const std::size_t width = byte_width(original.type.element);
  return every_tile(original, [&](const Tile& tile) {
    const std::string straight = read_tile(original, tile);
    const std::string turned = read_tile(copy, tile.transposed());
    for (std::int64_t row = 0; row < tile.rows; ++row) {
      for (std::int64_t column = 0; column < tile.columns; ++column) {
        if (std::memcmp(&straight[(row * tile.columns + column) * width],
                        &turned[(column * tile.rows + row) * width], width) != 0) {
          return false;
        }
      }
    }
    return true;
  });
}

}  // namespace

Equality compare(const io::StoredTensor& one, const io::StoredTensor& other) {
  const auto is_same = [&](const Tile& tile) { return read_tile(one, tile) == read_tile(other, tile); };
  if (one.type == other.type && every_tile(one, is_same)) return Equality::straight;
  return is_transposed_copy(one, other) ? Equality::transposed : Equality::none;
}

bool is_uniform(const io::StoredTensor& tensor) {
  if (!fingerprint_of(tensor)) return false;
  const std::string first = read_tile(tensor, {});
  return every_tile(tensor, [&](const Tile& tile) {
    const std::string bytes = read_tile(tensor, tile);
    return bytes.starts_with(first) && std::string_view{bytes}.substr(first.size()) ==
                                           std::string_view{bytes}.substr(0, bytes.size() - first.size());
  });
}

std::optional<Fingerprint> fingerprint_of(const io::StoredTensor& tensor) {
  const Tile whole = whole_tile(tensor);
  Fingerprint fingerprint{tensor.type, ""};
  try {
    if (tensor.type.shape.size() == 2) {
      std::ranges::sort(fingerprint.first.shape);
      for (std::int64_t index = 0; index < std::min({fingerprint_elements, whole.rows, whole.columns});
           ++index)
        fingerprint.second += read_tile(tensor, {index, index});
    } else {
      fingerprint.second = read_tile(tensor, {0, 0, 1, std::min(fingerprint_elements, whole.columns)});
    }
    fingerprint.second += read_tile(tensor, {whole.rows - 1, whole.columns - 1});
  } catch (const Refusal&) {
    return std::nullopt;  // Planning does without the weights, and check_weights reports them.
  }
  return fingerprint;
}

bool repeats_itself(const io::StoredTensor& tensor) {
  if (!fingerprint_of(tensor) || is_uniform(tensor)) return false;
  const std::string bytes = read_tile(tensor, whole_tile(tensor));
  std::size_t slice = bytes.size();
  for (const std::int64_t size : tensor.type.shape) {
    const std::size_t block = std::exchange(slice, slice / size);
    bool repeats = size > 1;
    for (std::size_t start = 0; repeats && start < bytes.size(); start += block)
      repeats = bytes.compare(start, slice, bytes, start + slice, slice) == 0;
    if (repeats) return true;
  }
  return false;
}

}  // namespace troupe::graph::importer
