#pragma once

#include <cstdint>
#include <initializer_list>

#include "kernels/check/cases.h"

namespace troupe::kernels::check {

enum class Spread : std::uint8_t {
  dense,
  transposed,  ///< Dense once its last two axes are swapped.
  odd,         ///< Axes in any order, with gaps, some backwards and some broadcast.
};

/// Where values are drawn from.
struct Range {
  double low = -1;
  double high = 1;
  bool is_whole = false;      ///< Whole numbers only, so that some are equal.
  bool has_extremes = false;  ///< Also NaN, infinities and zeros, or the ends of an integer type.
};

/// Draws inputs. A seed gives the same ones with every standard library.
class Sampler {
 public:
  explicit Sampler(std::uint64_t seed) : state_(seed) {}

  /// From `low` to `high`, both included.
  std::int64_t between(std::int64_t low, std::int64_t high);

  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }

  Spread any_spread() { return one_of({Spread::dense, Spread::transposed, Spread::odd}); }

  Sample draw(ElementType element, const Shape& shape, Spread spread, Range range = {});

  /// Dense, from given values.
  static Sample of(ElementType element, std::initializer_list<double> values);

  /// Repeats the sample's axes of size 1 to fill `shape`.
  static Sample broadcast(Sample sample, const Shape& shape);

 private:
  std::uint64_t next();
  void fill(Sample& sample, std::int64_t index, Range range);

  std::uint64_t state_;
};

/// `sizes` are the number of products, and their rows, depth and columns.
Case integer_product_case(Sampler& sampler, const Shape& sizes, Spread left, Spread right);

}  // namespace troupe::kernels::check
