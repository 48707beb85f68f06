#pragma once

#include <optional>
#include <vector>

#include "graph/builder.h"

namespace troupe::graph {

/// A larger constant, such as a mask, is judged by its parts where it can be.
inline constexpr std::int64_t evaluated_elements_max = 1 << 16;

/// The row number as a digit of the position along an axis, which may have been merged with others: position
/// i belongs to row (i / inner) % rows.
struct RowDigit {
  std::int64_t axis = 0;
  std::int64_t inner = 1;
  std::int64_t rows = 1;

  /// The digit that numbers the same elements as (row-major position / stride) % rows, which is what a
  /// reshape keeps. There is none if that straddles two axes.
  static std::optional<RowDigit> at_stride(const Shape& shape, std::int64_t stride, std::int64_t rows);

  std::int64_t stride(const Shape& shape) const { return dense_strides(shape)[axis] * inner; }
  std::int64_t period() const { return inner * rows; }

  friend auto operator<=>(const RowDigit&, const RowDigit&) = default;
};

/// Where a digit of an input of `y` lies in `y`, if `y` treats its values apart and alike. Not for a Reshape.
std::optional<RowDigit> carry_forward(Value y, std::size_t position, RowDigit digit);

/// For each input of `y`, the digit that is carried to `digit`, if it has one.
std::vector<std::optional<RowDigit>> carry_back(Value y, RowDigit digit);

/// An operation that carries `digit`, as it would be with so many rows.
Operation for_rows(Operation operation, RowDigit digit, std::int64_t rows);

/// The axis along which a Gather or Scatter indexes.
std::optional<std::int64_t> indexed_axis(const Node& node);

/// For a value that depends on no row but has room for them at `stride`: the stride at which each of its
/// inputs has, or 0. Nothing if only its contents can tell, or if it is a constant that is quick to compute.
std::optional<std::vector<std::int64_t>> source_strides(Value x, std::int64_t stride, std::int64_t rows);

/// The digit of constant `indices`, if each of their rows names the same places in that row of the `indexed`
/// axis, which has `size` positions.
std::optional<RowDigit> digit_of_indices(Value indices, RowDigit indexed, std::int64_t size);

/// Whether the rows of a constant, at this stride, are all the same.
bool rows_are_equal(Value constant, std::int64_t stride, std::int64_t rows);

}  // namespace troupe::graph
