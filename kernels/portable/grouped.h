#pragma once

#include "kernels/portable/dequantize.h"

// A GroupedMatMul first sorts its rows by group, so that neighbours in that order share a matrix.
namespace troupe::kernels::portable {

struct GroupedRows {
  static constexpr int order_input = 5;

  ElementType element;
  std::int64_t count;
  std::int64_t group_stride;
  Offsets<2> left_strides;

  TROUPE_HOST_DEVICE static std::int64_t row_at(const Buffers& buffers, std::int64_t place) {
    return at<std::int64_t>(buffers.inputs[order_input], place);
  }

  TROUPE_HOST_DEVICE std::int64_t group_of(const Buffers& buffers, std::int64_t row) const {
    return at<std::int64_t>(buffers.inputs[1], row * group_stride);
  }

  /// The first place in the order whose group is at least this.
  TROUPE_HOST_DEVICE std::int64_t start_of(const Buffers& buffers, std::int64_t group) const {
    std::int64_t low = 0;
    for (std::int64_t high = count; low < high;) {
      const std::int64_t middle = (low + high) / 2;
      if (group_of(buffers, row_at(buffers, middle)) < group) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  template <class T>
  TROUPE_HOST_DEVICE T left(const Buffers& buffers, std::int64_t row, std::int64_t depth) const {
    return load<T>(buffers.inputs[0], element, row * left_strides[0] + depth * left_strides[1]);
  }
};

/// The matrices of a forward pass, as numbers or as codes.
struct GroupedMatrices {
  std::int64_t count;
  std::int64_t depth;
  std::int64_t columns;
  Offsets<3>
      strides[3];  ///< By group, depth and column: of the numbers or codes, the scales and the zero points.
  bool is_quantized;
  bool is_signed;
  Dequantize quantization;

  template <class T>
  TROUPE_HOST_DEVICE T entry(const Buffers& buffers, ElementType element, std::int64_t group,
                             std::int64_t row, std::int64_t column) const {
    const auto offset = [&](int input, std::int64_t down) {
      return group * strides[input][0] + down * strides[input][1] + column * strides[input][2];
    };
    if (!is_quantized) return load<T>(buffers.inputs[2], element, offset(0, row));
    std::int64_t block = row;
    peel(block, quantization.block);
    const auto place = static_cast<int>(peel(row, quantization.packing));
    const int code = code_in(at<std::uint8_t>(buffers.inputs[2], offset(0, row)), place,
                             8 / quantization.packing, is_signed);
    return (T(code) - load<T>(buffers.inputs[4], element, offset(2, block))) *
           load<T>(buffers.inputs[3], element, offset(1, block));
  }
};

/// Gives one column for a tile of rows, reading each entry of a matrix once for all of its rows there. Teams
/// suit matrices that lie along their depth, and lone threads those that lie along their columns.
template <Form OwnForm>
struct GroupedProductWork {
  static constexpr Form form = OwnForm;
  static constexpr Types types = Types::floating;
  static constexpr int tile = 8;

  GroupedRows rows;
  GroupedMatrices matrices;

  template <class T>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    row<T>(SerialTeam{}, buffers, index);
  }

  template <class T, class Team>
  TROUPE_HOST_DEVICE void row(const Team& team, const Buffers& buffers, std::int64_t index) const {
    using Places = Lanes<std::int64_t, tile>;
    using Sums = Lanes<T, tile>;
    const std::int64_t column = peel(index, matrices.columns);
    // A last tile repeats the last row.
    const auto own = Places::from(
        [&](int i) { return GroupedRows::row_at(buffers, smaller(index * tile + i, rows.count - 1)); });
    const auto groups = Places::from([&](int i) { return rows.group_of(buffers, own[i]); });
    const auto products = [&](std::int64_t depth) {
      T weight = 0;
      return Sums::from([&](int i) {
        if (groups[i] < 0 || groups[i] >= matrices.count) return T(0);
        if (i == 0 || groups[i] != groups[i - 1])
          weight = matrices.entry<T>(buffers, rows.element, groups[i], depth, column);
        return rows.left<T>(buffers, own[i], depth) * weight;
      });
    };
    const Sums sums = team.fold(matrices.depth, Sums{}, products, [](const Sums& a, const Sums& b) {
      return combine_lanes(Reduction::sum, a, b);
    });
    team.each(1, [&](std::int64_t) {
      for (int i = 0; i < tile; ++i)
        store(buffers.output, rows.element, own[i] * matrices.columns + column, sums[i]);
    });
  }
};

/// An item sums over the rows of its group, in their order.
struct GroupedGradientWork {
  static constexpr Form form = Form::items;
  static constexpr Types types = Types::floating;

  GroupedRows rows;
  std::int64_t depth;
  std::int64_t columns;
  Offsets<2> result_strides;
  bool has_addend;
  Walk<1> addend;

  template <class T>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    std::int64_t group = index;
    const std::int64_t column = peel(group, columns);
    const std::int64_t down = peel(group, depth);
    const std::int64_t first = rows.start_of(buffers, group);
    const T total = sum_over<T>(SerialTeam{}, rows.start_of(buffers, group + 1) - first, [&](std::int64_t i) {
      const std::int64_t row = GroupedRows::row_at(buffers, first + i);
      return rows.left<T>(buffers, row, down) *
             load<T>(buffers.inputs[2], rows.element, row * result_strides[0] + column * result_strides[1]);
    });
    store(buffers.output, rows.element, index,
          has_addend ? load<T>(buffers.inputs[3], rows.element, addend(index)[0]) + total : total);
  }
};

}  // namespace troupe::kernels::portable
