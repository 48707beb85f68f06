#pragma once

#include "kernels/portable/work.h"

namespace troupe::kernels::portable {

/// Copies a view of the input to a view of the output. In octets, rows may have any length and alignment.
struct CopyWork {
  static constexpr Form form = Form::items;
  static constexpr Types types = Types::none;
  static constexpr bool widens = true;

  ElementType element;
  Walk<2> walk;
  Offsets<2> first;

  template <class, int Size = 1>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    const std::int64_t length = Size == 1 ? 1 : walk.size();
    const std::int64_t number = Size == 1 ? 0 : peel(index, Run<Size>::count_in(length));
    const Offsets<2> row = walk(index * length);
    const Run<Size> run(number, length, first[1] + row[1]);
    const auto stride = static_cast<int>(walk.stride(0));
    copy_strip<Size>({buffers.inputs[0], element, first[0] + row[0] + run.first * stride, run.count, stride},
                     {buffers.output, element, first[1] + row[1] + run.first, run.count});
  }
};

/// An octet shares its index, as in an embedding.
struct GatherWork {
  static constexpr Form form = Form::items;
  static constexpr Types types = Types::none;
  static constexpr bool widens = true;

  ElementType element;
  bool wraps;
  Walk<2> walk;  ///< Data, standing still along the axis, and indices.
  std::int64_t size;
  std::int64_t stride;

  template <class, int Size = 1>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    const Offsets<2> offsets = walk(index * Size);
    std::int64_t chosen = at<std::int64_t>(buffers.inputs[1], offsets[1]);
    const bool exists = buffers.admit(chosen, size, wraps);
    copy_strip<Size>(
        {buffers.inputs[0], element, exists ? offsets[0] + chosen * stride : 0, exists ? Size : 0},
        {buffers.output, element, index * Size});
  }
};

/// An item reads one line of indices in order, and applies the updates whose targets it owns. So no two items
/// write one element, the order is fixed without atomics, and the number of owners cannot change the result.
/// Having nowhere else to keep a total, it rounds to the element type after each update. An octet is
/// of lines that share their indices.
struct ScatterWork {
  static constexpr Form form = Form::items;
  static constexpr Types types = Types::all;
  static constexpr bool widens = true;

  Reduction reduction;
  ElementType element;
  Walk<3> walk;        ///< The starts of lines in the output, the indices and the updates,
  Offsets<3> strides;  ///< and the steps along them.
  std::int64_t lines;
  std::int64_t length;
  std::int64_t size;
  std::int64_t owners;  ///< Of a line's targets; a power of two.

  template <class T, int Size = 1>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    std::int64_t owner = index;
    const Offsets<3> line = walk(peel(owner, lines / Size) * Size);
    for (std::int64_t i = 0; i < length; ++i) {
      const std::int64_t target = target_of(buffers, line, i);
      if (target >= 0 && (target & (owners - 1)) == owner) apply<T, Size>(buffers, line, i, target);
    }
  }

  /// -1 if it is out of range.
  TROUPE_HOST_DEVICE std::int64_t target_of(const Buffers& buffers, const Offsets<3>& line,
                                            std::int64_t i) const {
    std::int64_t chosen = at<std::int64_t>(buffers.inputs[1], line[1] + i * strides[1]);
    return buffers.admit(chosen, size, true) ? chosen : -1;
  }

  template <class T, int Size>
  TROUPE_HOST_DEVICE void apply(const Buffers& buffers, const Offsets<3>& line, std::int64_t i,
                                std::int64_t target) const {
    const Strip total{buffers.output, element, line[0] + target * strides[0]};
    const Strip update{buffers.inputs[2], element, line[2] + i * strides[2]};
    const Tile<T, Size, 2> tile([&](int which) { return which == 0 ? total : update; });
    combine_lanes(reduction, tile[0], tile[1]).write(total);
  }
};

/// The same bits, from lines that share indices whose stable order is known. There is an item for each place
/// in that order, and the first for a target applies all of its updates, so none reads the whole list.
struct SortedScatterWork {
  static constexpr Form form = Form::items;
  static constexpr Types types = Types::single;
  static constexpr bool widens = true;
  static constexpr int order_input = 3;

  ScatterWork scatter;

  template <class T, int Size = 1>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    std::int64_t place = index;
    const Offsets<3> line = scatter.walk(peel(place, scatter.lines / Size) * Size);
    const auto update_at = [&](std::int64_t i) { return at<std::int64_t>(buffers.inputs[order_input], i); };
    const auto target_at = [&](std::int64_t i) {
      return i >= 0 && i < scatter.length ? scatter.target_of(buffers, line, update_at(i)) : -1;
    };
    const std::int64_t target = target_at(place);
    if (target < 0 || target_at(place - 1) == target) return;
    for (; target_at(place) == target; ++place)
      scatter.apply<T, Size>(buffers, line, update_at(place), target);
  }
};

/// One pass of a merge sort, from positions sorted in runs of `run` to runs of twice that. Each position
/// finds its own place, by a binary search of the run that it merges with.
struct MergeWork {
  static constexpr Form form = Form::items;
  static constexpr Types types = Types::all;

  ElementType element;
  bool descending;
  Walk<2> walk;        ///< The starts of lines in the values and the positions,
  Offsets<2> strides;  ///< and the steps along them.
  std::int64_t length;
  std::int64_t run;
  std::int64_t wrap;  ///< Is added to negative values, where they are indices that count from the end.

  template <class T>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    const std::int64_t place = peel(index, length);
    const Offsets<2> line = walk(index);
    const auto position_at = [&](std::int64_t i) {
      return run == 1 ? i : at<std::int64_t>(buffers.inputs[1], line[1] + i * strides[1]);
    };
    const auto key_at = [&](std::int64_t i) {
      T value = load<T>(buffers.inputs[0], element, line[0] + position_at(i) * strides[0]);
      if constexpr (std::is_same_v<T, std::int64_t>) value += value < 0 ? wrap : 0;
      const auto key = order_key(value);
      return descending ? ~key : key;
    };

    const std::uint64_t key = key_at(place);
    const bool is_second = (place & run) != 0;
    const std::int64_t other = smaller((place & -run) ^ run, length);
    std::int64_t low = other;
    std::int64_t high = smaller(other + run, length);
    while (low < high) {
      const std::int64_t middle = (low + high) / 2;
      const std::uint64_t rival = key_at(middle);
      if (rival < key || (rival == key && is_second)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    at<std::int64_t>(buffers.output, line[1] + ((place & ~run) + low - other) * strides[1]) =
        position_at(place);
  }
};

}  // namespace troupe::kernels::portable
