#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "base/elements.h"
#include "base/shapes.h"

// What each primitive computes. Every one has a single, dense output, and takes inputs of any strides, so
// that reshaping, transposing, broadcasting and slicing cost nothing. Shapes agree exactly: broadcasting is a
// stride of 0. Axes are never negative. Tensors may be empty. float16 and bfloat16 are computed in float32
// and rounded once. Integers wrap around. kernels/contracts.h says which inputs an output may overwrite.
namespace troupe::kernels {

enum class UnaryFunction : std::uint8_t {
  // Any number.
  negate,
  absolute,
  sign,
  relu,
  // Floating point. `round` goes to even.
  floor,
  ceil,
  round,
  reciprocal,
  sqrt,
  exp,
  expm1,
  log,
  log1p,
  logistic,
  erf,
  sin,
  cos,
  tan,
  asin,
  acos,
  atan,
  sinh,
  cosh,
  tanh,
  asinh,
  acosh,
  atanh,
  gelu,
  gelu_tanh,
  gelu_derivative,
  gelu_tanh_derivative,
};

enum class BinaryFunction : std::uint8_t {
  // Integer division truncates; by zero, it and the remainders give 0. `remainder` has the dividend's sign
  // and `modulo` the divisor's. `minimum` and `maximum` pass NaN on.
  add,
  subtract,
  multiply,
  divide,
  remainder,
  modulo,
  power,
  minimum,
  maximum,
  // Integers; the first three serve booleans too.
  bit_and,
  bit_or,
  bit_xor,
  shift_left,
  shift_right,
  // These give booleans.
  equal,
  less,
  less_equal,
};

constexpr bool is_comparison(BinaryFunction function) { return function >= BinaryFunction::equal; }

/// How values fold into one. `replace` keeps the last, and serves Scatter alone.
enum class Reduction : std::uint8_t { sum, product, minimum, maximum, replace };

/// (x)
struct Unary {
  UnaryFunction function;
};

/// (left, right) of one type.
struct Binary {
  BinaryFunction function;
};

/// (condition, if_true, if_false)
struct Select {};

/// (x) as the output's element type; to its own type, a dense copy. Floats truncate to integers, and anything
/// but 0 is true.
struct Cast {};

/// (x) with its bits unchanged, as another element type of the same width.
struct Bitcast {};

/// () gives 0, 1, 2, ... in row-major order.
struct Iota {};

/// (key) gives float32 values uniform in [0, 1). `key` is int64[3]: seed, step, first row. Element i is a
/// hash of seed, step, `sequence` and its position in the whole batch, first_row * elements_per_row + i.
struct Random {
  std::int64_t sequence = 0;
  std::int64_t elements_per_row = 0;
};

/// (x, scalar filler) puts x[i] at before + i * step along each axis, and the filler everywhere else.
struct Pad {
  Shape before;
  Shape step;
};

/// (parts...)
struct Concat {
  std::int64_t axis = 0;
};

/// (data, int64 indices) gives output[.., i, ..] = data[.., indices[.., i, ..], ..]. The indices have the
/// output's shape, which is data's but for `axis`. A negative index counts from the end if `wraps`. One out
/// of range raises a Fault and reads as 0.
struct Gather {
  std::int64_t axis = 0;
  bool wraps = true;
};

/// (data, int64 indices, updates) is the inverse of Gather: data, with the updates folded in, in ascending
/// order along `axis`. A negative index counts from the end; one out of range raises a Fault and is skipped.
/// The output may be the same memory as a dense `data`.
struct Scatter {
  std::int64_t axis = 0;
  Reduction reduction = Reduction::replace;
};

/// (x) with the ascending `axes` folded to size 1. Folding nothing gives the identity (0, 1, or an extreme).
struct Reduce {
  Reduction reduction = Reduction::sum;
  Axes axes;
  bool squares = false;  ///< Folds x * x, of floats. No graph has this: the compiler joins it.
};

/// (x) gives the int64 position of the minimum or maximum along `axis`, which keeps size 1.
struct ArgReduce {
  Reduction reduction = Reduction::maximum;
  std::int64_t axis = 0;
  bool prefers_last = false;
};

/// (x) gives inclusive running sums or products.
struct Scan {
  Reduction reduction = Reduction::sum;
  std::int64_t axis = 0;
};

/// (x) gives the int64 positions that sort it. Equal values keep their order, and NaN counts as the largest.
struct Sort {
  std::int64_t axis = 0;
  bool descending = false;
};

/// (float32 boxes [lines, n, 4], int64 counts [lines, 1]) goes through each line's first `count` boxes, and
/// keeps those whose intersection over union with each kept so far is at most `threshold`. A box is its least
/// corner and then its greatest. It gives the first positions kept, as int64 [lines, any], and then -1.
struct Suppress {
  double threshold = 0;
};

/// What a product or a convolution applies to its sums, last of all. It is set only after differentiation.
/// Half types may or may not be rounded before it; see kernels/epilogue.h.
using Activation = std::optional<UnaryFunction>;

/// (left [.., m, k], right [.., k, n], optional addend [.., m, n]) of one type. A bias is a broadcast addend.
/// The output may be the same memory as a dense addend, which accumulates.
struct MatMul {
  Activation activation;
};

/// How a window slides, by spatial axis. The padding at the end is whatever the output's size implies.
struct Window {
  Shape size;
  Shape strides;
  Shape dilations;
  Shape padding_before;
};

/// Relates an image [batch, channels, spatial...], weights [features, channels / groups, window...] and a
/// result [batch, features, spatial...] by cross-correlation, over 1 to 3 spatial axes of floating point.
struct Convolution {
  enum class Pass : std::uint8_t {
    forward,          ///< (image, weights, optional bias [features], optional addend) gives the result.
    image_gradient,   ///< (result, weights) gives the image. This is the transposed convolution.
    weight_gradient,  ///< (image, result) gives the weights.
  };

  Pass pass = Pass::forward;
  Window window;
  std::int64_t groups = 1;
  Activation activation;  ///< Follows the addend, which has the result's shape.
};

/// (image [batch, channels, spatial...]) folds each window, over 1 to 3 spatial axes, skipping the padding.
struct Pool {
  enum class Kind : std::uint8_t {
    sum,
    maximum,
    position_of_maximum,  ///< The first, as an int64 row-major position among the spatial axes.
  };

  Kind kind = Kind::maximum;
  Window window;
};

/// (x) gives exp(x - max) / sum(exp(x - max)) along the last axis, or its logarithm.
struct Softmax {
  bool logarithm = false;
};

/// (x, scale [n], optional bias [n]) gives y / sqrt(mean(y * y) + epsilon) * scale + bias along the last
/// axis. y is x less its mean if `centered` (layer normalisation), and otherwise x (RMS normalisation).
struct Normalize {
  bool centered = true;
  double epsilon = 0;
};

/// (int8 or uint8 bytes, scale, zero point) gives (code - zero point) * scale. The output and those two have
/// one type, which is float32, float16 or bfloat16. Each byte holds `packing` codes that are neighbours along
/// the last axis, from its low bits up, and signed if it is. Along `axis`, each `block` of codes has one
/// scale and zero point. So the inputs are shorter than the output by those factors, rounded up.
struct Dequantize {
  int packing = 1;  ///< 1, 2 or 4.
  std::int64_t axis = 0;
  std::int64_t block = 1;
  bool allows_int8_factor = false;  ///< For QuantizedMatMul::may_round_left.
};

/// Multiplies each row by the matrix of its group, as a mixture of experts does. Groups are int64 [m, 1], and
/// one out of range has a matrix of zeros. All else is of one floating type.
struct GroupedMatMul {
  enum class Pass : std::uint8_t {
    forward,  ///< (left [m, k], groups, matrices [g, k, n]) gives the result [m, n].

    /// (left, groups, result, optional addend) gives the matrices. The output may be the same memory as a
    /// dense addend, which accumulates.
    weight_gradient,
  };

  Pass pass = Pass::forward;

  /// If it is set, its three inputs stand for the transposed matrices [g, n, k], with blocks along k.
  std::optional<Dequantize> quantization;
};

/// (left [m, k], codes [n, k / packing], scales [n, blocks], zero points, optional addend [m, n]) multiplies
/// by the transpose of what a Dequantize along k would give. The zero points are like the scales, or else
/// packed like the codes. A row of codes lies densely, and both k and a block are whole groups. On a host
/// device, a row's bits do not depend on the other rows.
struct QuantizedMatMul {
  static constexpr std::int64_t group = 32;

  int packing = 2;  ///< 1 or 2.
  std::int64_t block = group;

  /// A host device may round each block of `left` to int8, scaled so that its largest magnitude is 127.
  bool may_round_left = false;

  bool gives_weights = false;  ///< It gives them as [n, k], and no product.
};

/// (left [.., m, k], right [.., k, n], the left's zero points, the right's) gives the product of the codes
/// less their zero points, as int32. Each side is int8 or uint8. Zero points have the output's shape, and are
/// the same along a row for the left, and along a column for the right.
struct IntegerMatMul {
  /// The others surround a MatMul of int8, which knows no zero points. A line of ones on either side has it
  /// sum the other's lines, and those sums are all that the correction needs.
  enum class Step : std::uint8_t {
    whole,
    signed_lines,  ///< (codes [.., lines, k]) gives them as int8, less 128 if unsigned; then ones; then
                   ///< zeros.
    correction,    ///< (the product of signed lines, both zero points) gives the result.
  };

  Step step = Step::whole;
  std::int64_t depth = 0;  ///< k, for the correction.
};

/// (keys [t, key heads, d], values [t, key heads, e], int64 slots [t]) writes each token into the pages that
/// are its output, and leaves the rest of them as it is. Slot s is place s % page_tokens of page s /
/// page_tokens, and a negative one is nowhere. kernels/pages.h has the layout.
struct StorePages {
  std::int32_t layer = 0;  ///< Tells its pages from others.
};

/// (queries [t, heads, d], pages, int64 positions [t], int64 sequences [t], int32 tables [any, any]) gives
/// [t, heads, e]: each token's Attention to its own position and those before it. Its sequence is the row of
/// the tables that lists its pages in order; a negative one gives zeros. All but the queries are dense. On a
/// host device, a token's bits do not depend on the other tokens.
struct PagedAttention {
  double scale = 1;
  double soft_cap = 0;
  std::int64_t window = 0;  ///< If positive, how many positions a token sees, with its own.
};

/// (logits [rows, n], settings [rows, ..], uint8 seen [rows, n / 8 rounded up]) chooses a token in each row.
/// `seen` has a bit for each token that is penalised, from the low bit up. The settings and the output are
/// dense float64, with a row of kernels/sampling.h each.
struct SampleToken {};

/// (y, dy) gives `factor` times the gradient of the input of the Softmax whose result is y.
struct SoftmaxGradient {
  bool logarithm = false;
  double factor = 1;
};

/// (x, dy, scale, optional addend), all of one shape, gives the gradient of x plus the addend. With
/// `gives_scale_terms`, (x, dy) gives what sums over the rows to the scale's gradient, perhaps in float32.
struct NormalizeGradient {
  Normalize normalize;
  bool gives_scale_terms = false;
};

/// (logits [.., n], int64 labels [.., 1]) gives what Gather would pick from a logarithmic Softmax, in float32
/// for a half type. Cross-entropy is its negative.
struct LogLikelihood {
  bool wraps = false;
};

/// (logits, labels, dy [.., 1], optional likelihoods) gives the gradient of the logits. The likelihoods save
/// a pass over the logits, and cost a few bits of float32.
struct LogLikelihoodGradient {
  LogLikelihood likelihood;
};

/// Zeroes each element whose random number is below `ratio`, and multiplies the others by `factor`.
struct Dropout {
  Random random;
  double ratio = 0;
  double factor = 1;
};

/// (queries [batch, m, heads, d], keys [batch, n, key heads, d], values [batch, n, key heads, e], optional
/// mask [batch, m, heads, n]) gives softmax(scale * queries * transpose(keys) + mask) * values for each head,
/// as [batch, m, heads, e]. Neighbouring heads share a key head. A query whose scores are all minus infinity
/// gives zeros. No size is 0, and the mask may have another type if both are computed in float32.
struct Attention {
  double scale = 1;                      ///< Positive.
  std::optional<std::int64_t> diagonal;  ///< Makes it causal: query i sees the keys up to i + diagonal.

  /// Makes the output a flat record: the result, and then the bits of each query's log-sum-exp in float32.
  /// kernels/attention.h has the layout.
  bool keeps_statistics = false;

  double soft_cap =
      0;  ///< If positive, a scaled score s becomes soft_cap * tanh(s / soft_cap), before the mask.

  /// Of the softmax, as [batch, heads, m, n]. Its key is one more input, the last.
  std::optional<Dropout> dropout;
};

/// (queries, keys, values, record, the result's gradient, optional mask) gives the gradients of the first
/// three, each dense, in one flat output.
struct AttentionGradient {
  Attention attention;
};

/// The steps of an Attention between its products. Scores are [batch, heads, m, n].
struct AttentionWeights {
  enum class Result : std::uint8_t {
    softmax,       ///< Of (scores, optional mask).
    statistics,    ///< Its log-sum-exp, in float32.
    cap_gradient,  ///< (scores, dy) gives dy times the slope of the soft cap.
  };

  Attention attention;
  Result result = Result::softmax;
};

/// (x, key) applies a Dropout to part of a tensor, in which x lies from `first` on with these strides.
struct AttentionDropout {
  Dropout dropout;
  Strides strides;
  std::int64_t first = 0;
};

/// Elementwise calls in one pass, over types that are computed in float32 and booleans, with casts between
/// float32 and the integers of quantised models. A running value
/// starts as the first input. Each link takes it as one operand and the next inputs as the others, and rounds
/// as the call alone would. kernels/contracts.h says which calls can be links.
struct Chain {
  static constexpr int inputs_max = 4;
  static constexpr int links_max = 8;

  struct Link {
    enum class Kind : std::uint8_t { cast, unary, binary, select };

    Kind kind = Kind::cast;
    UnaryFunction unary{};
    BinaryFunction binary{};
    std::uint8_t position = 0;  ///< Of the running value among the operands.
    ElementType element = ElementType::float32;

    constexpr int operand_count() const { return kind == Kind::select ? 3 : kind == Kind::binary ? 2 : 1; }
  };

  std::vector<Link> links;
};

/// (gradient, settings, state...) takes one optimizer step, by PyTorch's definitions, in one pass. The output
/// is the weight, changed in place like the state, and the gradient is left zeroed for the next step. All are
/// dense and of one floating type but `settings`, which is float64: a Step, and then a Group for each group
/// of parameters. SGD's state is its velocity, if it has momentum; Adam's is its two moments. All state
/// starts as zeros.
struct Update {
  enum class Rule : std::uint8_t { sgd, nesterov, adam, adamw };

  struct Step {
    double number = 1;
    double gradient_factor = 1;  ///< If it is negative, nothing changes but the gradient.
  };

  struct Group {
    double learning_rate = 0;
    double weight_decay = 0;
    double beta1 = 0;  ///< Or SGD's momentum.
    double beta2 = 0;
    double epsilon = 0;
  };

  Rule rule = Rule::sgd;
  std::int32_t group = 0;

  TROUPE_HOST_DEVICE bool is_adaptive() const { return rule >= Rule::adam; }
};

using Primitive =
    std::variant<Unary, Binary, Select, Cast, Iota, Random, Pad, Concat, Gather, Scatter, Reduce, ArgReduce,
                 Scan, Sort, MatMul, Convolution, Pool, Softmax, Normalize, Dequantize, SoftmaxGradient,
                 NormalizeGradient, LogLikelihood, LogLikelihoodGradient, Attention, AttentionGradient,
                 AttentionWeights, Chain, Update, Bitcast, Suppress, GroupedMatMul, AttentionDropout,
                 QuantizedMatMul, StorePages, PagedAttention, SampleToken, IntegerMatMul>;

}  // namespace troupe::kernels
