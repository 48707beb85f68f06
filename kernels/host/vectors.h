#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/host/panels.h"
#include "kernels/host/strips.h"
#include "kernels/host/words.h"
#include "kernels/portable/update.h"
#include "kernels/primitives.h"

namespace troupe::kernels::host {

/// Like `tile_columns_max`, for a PanelProduct.
inline constexpr std::int64_t panel_columns_max = 32;

/// output = left * right, or += if it `accumulates`, for operands that are in the cache and not worth
/// packing. The columns are rounded up to whole panels, each `Vectors::panel_columns` floats side by side.
struct PanelProduct {
  const float* left;
  std::int64_t left_row_stride;
  std::int64_t left_column_stride;
  const float* right;
  std::int64_t right_row_stride;
  std::int64_t right_panel_stride;
  float* output;
  std::int64_t output_stride;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;
  bool accumulates = false;
};

/// What was subtracted from some scores, and the sum of their exponentials afterwards.
struct Exponentials {
  float shift;
  float total;
};

/// No instruction set has more floats in a vector.
inline constexpr std::int64_t lanes_max = 16;

/// Floats to copy, by their offsets.
struct Run {
  std::int64_t from;
  std::int64_t to;
  std::int64_t count;
};

/// The inner loops of the tuned kernels, for one instruction set. They work on runs of floats at any address.
/// An output may be the same memory as an input.
struct Vectors {
  using Count = std::int64_t;

  /// From and to float32, float16, bfloat16, boolean, or a type that `is_quantized`.
  void (*widen)(ElementType element, std::byte* from, Count stride, Count count, float* to);
  void (*narrow)(ElementType element, const float* from, Count count, std::byte* to);

  /// Each run is read with the stride, and written densely.
  void (*copy_runs)(const float* from, Count stride, std::span<const Run> runs, float* to);

  /// to[column][row] = from[row][column]
  void (*transpose)(const float* from, Count from_stride, Count rows, Count columns, float* to,
                    Count to_stride);

  void (*unary)(UnaryFunction function, const float* x, Count count, float* output);

  /// A comparison gives 0 or 1.
  void (*binary)(BinaryFunction function, const float* left, const float* right, Count count, float* output);

  /// No power.
  void (*binary_with_number)(BinaryFunction function, const float* left, float right, Count count,
                             float* output);
  void (*select)(const float* condition, const float* if_true, const float* if_false, Count count,
                 float* output);
  float (*fold)(Reduction reduction, const float* x, Count count);
  void (*softmax)(bool logarithm, const float* x, Count count, float* output);

  /// `bias` may be null.
  void (*normalize)(const Normalize& normalize, const float* x, const float* scale, const float* bias,
                    Count count, float* output);

  /// The moments that the rule does not keep are null.
  void (*update)(const portable::Coefficients<float>& coefficients, float* gradient, float* first,
                 float* second, Count count, float* weight);

  Count tile_columns;

  /// Deals one row out to panels that lie `panel_stride` apart, and fills the last one up with zeros.
  void (*deal)(const float* from, Count count, float* to, Count panel_stride);

  /// Deals the rows of a block out to panels that follow each other.
  void (*deal_rows)(const float* from, Count stride, Count rows, Count columns, float* to);
  void (*multiply)(const PackedProduct& product, Lookahead& ahead);

  // The same sums for a thin product with no Finish, from a right operand that is not packed. Its columns are
  // a multiple of `lanes_max`, and its depth is summed `part` at a time.

  /// `sums` has room for the output.
  void (*multiply_by_rows)(const PackedProduct& product, Count part, const float* right, Count row_stride,
                           float* sums);

  /// The depth is a multiple of 4.
  void (*multiply_by_columns)(const PackedProduct& product, Count part, const float* right,
                              Count column_stride);

  // Winograd's transforms, between `count` items side by side and their 16 terms. They work on whole vectors,
  // so they read and write as if `count` were rounded up to a multiple of `lanes_max`.

  /// From dense 3x3 filters.
  void (*spread_filters)(const float* filters, Count count, float* to, Count term_stride);

  /// From 4x4 patches of an image, one at every other column.
  void (*spread_patches)(const float* image, Count row_stride, Count count, float* to, Count term_stride);

  /// To 2x2 patches of a result. What it writes beyond the upper row spares the lower one.
  void (*gather_patches)(const float* from, Count term_stride, Count count, float bias, float* result,
                         Count row_stride);

  /// exp(scale * scores - shift), with a shift that makes the largest 1 unless all are 0. `output` may be
  /// null.
  Exponentials (*exponentiate)(const float* scores, float scale, Count count, float* output);

  /// x * factor + addend. Here and below, `addend` may be null.
  void (*scale)(const float* x, float factor, const float* addend, Count count, float* output);
  void (*softmax_gradient)(const SoftmaxGradient& settings, const float* y, const float* dy, Count count,
                           float* output);
  void (*normalize_gradient)(const NormalizeGradient& settings, const float* x, const float* dy,
                             const float* scale, const float* addend, Count count, float* output);

  Count panel_columns;
  void (*multiply_panels)(const PanelProduct& product);

  /// The same with panels of `page_tokens` columns. It prefetches as much from `ahead` on as it reads.
  void (*multiply_pages)(const PanelProduct& product, const std::byte* ahead);

  /// Rounds a row to int8, for a WeightStrip. Its groups go `stride` apart.
  void (*round_row)(const QuantizedMatMul& product, const float* row, Count depth, RoundedGroup* to,
                    Count stride);

  /// `left` is [group][row].
  void (*multiply_rounded)(const WeightStrip& strip, const RoundedGroup* left);

  /// `panel` has room for `block_depth_max` by `tile_columns` floats.
  void (*multiply_unrounded)(const WeightStrip& strip, const float* left, Count left_stride, float* panel);

  /// The codes in `count` bytes, as floats.
  void (*widen_codes)(const std::byte* bytes, Count count, int packing, bool is_signed, float* to);

  /// The fastest for factors of that type, or null if they are best multiplied as floats.
  const WordUnit* (*word_unit)(ElementType factors);
  void (*make_words)(const WordSource& source, Count count, Word* to);
  void (*correct_sums)(const Correction& correction, const Word* sums, Count count, Word* to);
  bool (*are_small_codes)(const std::byte* int8s, Count count);
};

/// Those of the best instruction set that this processor has.
const Vectors& best_vectors();

constexpr bool is_vectorized(UnaryFunction function) {
  using enum UnaryFunction;
  return function == negate || function == absolute || function == relu || function == round ||
         function == reciprocal || function == sqrt || function == exp || function == logistic ||
         function == erf || function == tanh || function >= gelu;
}

constexpr bool is_vectorized(BinaryFunction function) {
  using enum BinaryFunction;
  return function <= divide || (function >= power && function <= maximum) || is_comparison(function);
}

}  // namespace troupe::kernels::host
