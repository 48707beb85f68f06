#pragma once

#include "kernels/portable/work.h"

namespace troupe::kernels::portable {

/// Folds each result's values in one or more chunks. Row number `chunk * results + result` gives that element
/// of the output, or that octet of results which lie side by side.
struct ReduceWork {
  static constexpr Form form = Form::rows;
  static constexpr Types types = Types::all;
  static constexpr bool widens = true;

  Reduction reduction;
  ElementType from;
  ElementType to;
  Walk<1> kept;
  Walk<1> folded;
  std::int64_t results;
  std::int64_t length;
  std::int64_t chunk_length;
  bool squares;

  template <class T, int Size = 1, class Team>
  TROUPE_HOST_DEVICE void row(const Team& team, const Buffers& buffers, std::int64_t index) const {
    using Values = Lanes<T, Size>;
    std::int64_t chunk = index;
    const std::int64_t start = kept(peel(chunk, results / Size) * Size)[0];
    const std::int64_t first = chunk * chunk_length;
    const auto values_at = [&](std::int64_t i) -> Values {
      const Strip strip{buffers.inputs[0], from, start + folded(first + i)[0]};
      const Values values = Tile<T, Size, 1>([&](int) { return strip; })[0];
      return squares ? Values::from([&](int lane) { return times(values[lane], values[lane]); }) : values;
    };
    const Values total =
        team.fold(smaller(chunk_length, length - first),
                  Values::from([&](int) { return identity_of<T>(reduction, to); }), values_at,
                  [&](const Values& a, const Values& b) { return combine_lanes(reduction, a, b); });
    team.each(1, [&](std::int64_t) { total.write({buffers.output, to, index * Size}); });
  }
};

/// The lines of a tensor along one axis.
struct Lines {
  ElementType element;
  Walk<2> walk;        ///< Their starts in the input and the output,
  Offsets<2> strides;  ///< and the steps along them.
  std::int64_t length;
};

/// NaN wins, as it does in Reduce.
struct ArgReduceWork {
  static constexpr Form form = Form::rows;
  static constexpr Types types = Types::all;

  ArgReduce choice;
  Lines lines;

  struct Candidate {
    std::uint64_t key;
    std::int64_t position;
  };

  template <class T, class Team>
  TROUPE_HOST_DEVICE void row(const Team& team, const Buffers& buffers, std::int64_t index) const {
    const std::int64_t start = lines.walk(index)[0];
    const Candidate best = team.fold(
        lines.length, Candidate{0, choice.prefers_last ? 0 : INT64_MAX},
        [&](std::int64_t i) {
          const T value = load<T>(buffers.inputs[0], lines.element, start + i * lines.strides[0]);
          const bool flips = choice.reduction == Reduction::minimum && !is_nan(value);
          return Candidate{flips ? ~order_key(value) : order_key(value), i};
        },
        [&](Candidate a, Candidate b) {
          if (a.key != b.key) return a.key > b.key ? a : b;
          return (a.position > b.position) == choice.prefers_last ? a : b;
        });
    team.each(1, [&](std::int64_t) {
      at<std::int64_t>(buffers.output, index) = lines.length == 0 ? 0 : best.position;
    });
  }
};

struct ScanWork {
  static constexpr Form form = Form::items;
  static constexpr Types types = Types::all;

  Reduction reduction;
  Lines lines;

  template <class T>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    const Offsets<2> line = lines.walk(index);
    T total = identity_of<T>(reduction, lines.element);
    for (std::int64_t i = 0; i < lines.length; ++i) {
      total = combine(reduction, total,
                      load<T>(buffers.inputs[0], lines.element, line[0] + i * lines.strides[0]));
      store(buffers.output, lines.element, line[1] + i * lines.strides[1], total);
    }
  }
};

struct MatMulWork {
  static constexpr Form form = Form::items;
  static constexpr Types types = Types::all;

  ElementType element;
  ElementType result;  ///< Of the addend and the output.
  bool has_addend;
  Walk<3> walk;        ///< The left's row, the right's column and the addend.
  Offsets<2> strides;  ///< Along the row and the column.
  std::int64_t depth;

  template <class T>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    const Offsets<3> offsets = walk(index);
    const T total = T(sum_over<Wrapping<T>>(SerialTeam{}, depth, [&](std::int64_t i) {
      return times(load<T>(buffers.inputs[0], element, offsets[0] + i * strides[0]),
                   load<T>(buffers.inputs[1], element, offsets[1] + i * strides[1]));
    }));
    const T addend = has_addend ? load<T>(buffers.inputs[2], result, offsets[2]) : 0;
    store(buffers.output, result, index, plus(total, addend));
  }
};

}  // namespace troupe::kernels::portable
