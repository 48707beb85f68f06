#include "graph/samples.h"

#include <algorithm>
#include <cmath>

#include "base/elements.h"
#include "base/errors.h"
#include "graph/inspect.h"

namespace troupe::graph {
namespace {

using Series = std::vector<double>;

constexpr std::int64_t sampled_rows_max = 12;
constexpr std::int64_t sampled_columns_max = 16384;

/// Empty if they cannot be read.
Series read_series(const ModelParameter& parameter, std::int64_t first, std::int64_t count) {
  const ElementType element = parameter.type.element;
  if (!is_floating(element) || !parameter.read || count == 0) return {};
  const Tensor part{TensorType{element, {count}}};
  try {
    parameter.read(first * byte_width(element), part.bytes());
  } catch (const Refusal&) {
    return {};  // Planning does without the weights.
  }
  const Tensor wide = cast_tensor(part, ElementType::float64);
  return {wide.values<double>().begin(), wide.values<double>().end()};
}

double largest_in(const Series& series) {
  double largest = 0;
  for (const double value : series) largest = std::max(largest, std::abs(value));
  return largest;
}

/// The squares of a sine and its cosine add up to 1, so the smallest pairs with the largest in any layout.
bool are_pairs_of_sines(const std::vector<Series>& rows, double tolerance) {
  if (rows.size() < 2 || rows.front().size() < 4) return false;
  std::optional<double> radius;
  bool varies = false;
  for (Series squares : rows) {
    for (double& value : squares) value *= value;
    std::ranges::sort(squares);
    radius = radius.value_or(squares.front() + squares.back());
    const double slack = 2 * tolerance * *radius;
    for (std::size_t low = 0; low < squares.size() / 2; ++low) {
      if (std::abs(squares[low] + squares[squares.size() - 1 - low] - *radius) > slack) return false;
      // Signs, and zeros and ones, pair up too.
      varies |= squares[low] > 2 * slack && squares[low] < *radius / 2 - 2 * slack;
    }
  }
  return varies;
}

/// Every sinusoid of frequency w has x[p - 1] + x[p + 1] = 2 cos(w) x[p].
bool are_sinusoids(const std::vector<Series>& all, double tolerance) {
  if (all.size() < 2 || all.front().size() < 5) return false;
  double amplitude = 0;
  for (const Series& series : all) amplitude = std::max(amplitude, largest_in(series));
  bool oscillates = false;
  for (const Series& x : all) {
    double product = 0;
    double square = 0;
    for (std::size_t p = 1; p + 1 < x.size(); ++p) {
      product += (x[p - 1] + x[p + 1]) * x[p];
      square += x[p] * x[p];
    }
    const double factor = square > 0 ? std::clamp(product / square, -2.0, 2.0) : 2;
    for (std::size_t p = 1; p + 1 < x.size(); ++p) {
      if (std::abs(x[p - 1] + x[p + 1] - factor * x[p]) > 4 * tolerance * amplitude) return false;
    }
    // A ramp, and signs that alternate, fit too.
    oscillates |= std::abs(factor) < 1.95 && std::abs(factor) > 0.05 && largest_in(x) > amplitude / 2;
  }
  return oscillates;
}

}  // namespace

bool is_table_of_sines(const ModelParameter& parameter) {
  const Shape shape = without_unit_axes(parameter.type.shape);
  if (shape.size() < 2 || element_count(shape) == 0 || shape.back() > sampled_columns_max) return false;
  const std::int64_t width = shape.back();
  std::vector<Series> rows;
  for (std::int64_t row = 0; row < std::min(sampled_rows_max, element_count(shape) / width); ++row) {
    Series values = read_series(parameter, row * width, width);
    if (!std::ranges::all_of(values, [](double value) { return std::isfinite(value); })) return false;
    // A row for padding or a class token is zero, and comes early.
    if (largest_in(values) > 0) {
      rows.push_back(std::move(values));
    } else if (row < 2) {
      rows.clear();
    } else {
      return false;
    }
  }
  if (rows.empty()) return false;
  std::vector<Series> columns(width);
  for (const Series& row : rows) {
    for (std::int64_t column = 0; column < width; ++column) columns[column].push_back(row[column]);
  }
  const ElementType element = parameter.type.element;
  const double tolerance = element == ElementType::bfloat16  ? 8e-3
                           : element == ElementType::float16 ? 1e-3
                                                             : 2e-4;
  return are_pairs_of_sines(rows, tolerance) || are_sinusoids(columns, tolerance) ||
         are_sinusoids(rows, tolerance);
}

bool looks_like_scales(const ModelParameter& parameter) {
  const Series values =
      read_series(parameter, 0, std::min(sampled_columns_max, element_count(parameter.type.shape)));
  return std::ranges::all_of(values, [](double value) { return value > 0; }) &&
         std::ranges::adjacent_find(values, std::not_equal_to{}) != values.end();
}

}  // namespace troupe::graph
