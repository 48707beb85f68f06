#include "graph/integer_products.h"

#include <algorithm>

#include "graph/inspect.h"
#include "graph/rewrite.h"

namespace troupe::graph {
namespace {

/// Of a sum that is no int32 in the model, and so must not wrap.
constexpr std::int64_t exact_depth_max = INT32_MAX / (255 * 255);

/// With fewer features in a group, gathering the patches costs more than the integers save over float32.
constexpr std::int64_t worthwhile_features_min = 16;

bool is_code(ElementType element) { return element == ElementType::int8 || element == ElementType::uint8; }

/// A value as (codes - zero point) * scale. All are of the new graph, and have the value's shape.
struct Quantized {
  Value codes;
  std::optional<Value> zero_point;  ///< Of the codes' type.
  std::optional<Value> scale;

  Quantized through(const std::function<Value(Value)>& view) const {
    return {view(codes), zero_point ? std::optional{view(*zero_point)} : std::nullopt,
            scale ? std::optional{view(*scale)} : std::nullopt};
  }

  bool is_uniform_along(std::int64_t axis) const {
    const auto is_uniform = [&](const std::optional<Value>& x) {
      return !x || x->size(axis) == 1 || uniform_number(*x) || layout_of(*x).operand.strides[axis] == 0;
    };
    return is_uniform(zero_point) && is_uniform(scale);
  }
};

/// The view that `old` is, of another value.
Value viewed_like(Value old, Value x) {
  return x.builder().add(old.node().operation, {x}, {x.element(), old.shape()});
}

/// `old` before it was cast, if its numbers are sure to be codes of that type.
std::optional<Value> as_codes(Rewriter& rewriter, Value old, ElementType code) {
  if (old.node().is_view()) {
    const std::optional<Value> x = as_codes(rewriter, old.input(0), code);
    return x ? std::optional{viewed_like(old, *x)} : std::nullopt;
  }
  if (old.node().as<kernels::Cast>() && old.input(0).element() == code) return rewriter.renewed(old.input(0));
  const auto* literal = old.node().as<Literal>();
  if (literal == nullptr) return std::nullopt;
  const Tensor codes = cast_tensor(literal->tensor, code);
  if (!std::ranges::equal(cast_tensor(codes, old.element()).bytes(), literal->tensor.bytes()))
    return std::nullopt;
  return rewriter.builder().literal(codes);
}

std::optional<Quantized> as_quantized(Rewriter& rewriter, Value old) {
  const Node& node = old.node();
  if (node.as<kernels::Cast>())
    return is_code(old.input(0).element()) ? std::optional{Quantized{rewriter.renewed(old.input(0))}}
                                           : std::nullopt;
  if (const auto* kind = node.as<kernels::Dequantize>(); kind && kind->packing == 1 && kind->block == 1) {
    const std::optional<Value> zero_point = as_codes(rewriter, old.input(2), old.input(0).element());
    if (!zero_point) return std::nullopt;
    return Quantized{rewriter.renewed(old.input(0)), zero_point, rewriter.renewed(old.input(1))};
  }
  const bool shifts = is(old, BinaryFunction::subtract);
  const bool scales = is(old, BinaryFunction::multiply) && old.element() == ElementType::float32;
  // Looking at most two steps down keeps this from walking a long chain of arithmetic.
  if (shifts && !viewed_by(old.input(0)).node().as<kernels::Cast>()) return std::nullopt;
  if (scales && is(viewed_by(old.input(0)), BinaryFunction::multiply)) return std::nullopt;
  std::optional<Quantized> x =
      shifts || scales || node.is_view() ? as_quantized(rewriter, old.input(0)) : std::nullopt;
  if (!x) return std::nullopt;
  if (node.is_view()) return x->through([&](Value part) { return viewed_like(old, part); });
  if (x->scale) return std::nullopt;
  if (scales) return Quantized{x->codes, x->zero_point, rewriter.renewed(old.input(1))};
  x->zero_point = as_codes(rewriter, old.input(1), x->codes.element());
  return x->zero_point ? x : std::nullopt;
}

/// `x` with one element along each axis where it is broadcast, so that formulas over it stay small.
Value distinct(Value x) {
  const Strides strides = layout_of(x).operand.strides;
  for (std::int64_t axis = 0; axis < x.rank(); ++axis) {
    if (strides[axis] == 0 && x.size(axis) > 1) x = slice(x, axis, 0, 1);
  }
  return x;
}

/// The settings of the two sides have been cut to size 1 along the depth, and broadcast to the result.
Value multiply_codes(const Quantized& left, const Quantized& right, ElementType element) {
  const Shape shape = with_size(left.codes.shape(), left.codes.rank() - 1, right.codes.size(-1));
  Builder& builder = left.codes.builder();
  const auto zero_points = [&](const Quantized& x) {
    return broadcast_to(x.zero_point ? *x.zero_point : scalar_like(x.codes, 0), shape);
  };
  const Value sums = cast(
      builder.add(kernels::IntegerMatMul{}, {left.codes, right.codes, zero_points(left), zero_points(right)},
                  {ElementType::int32, shape}),
      element);
  if (!left.scale && !right.scale) return sums;
  if (!left.scale || !right.scale) return sums * (left.scale ? *left.scale : *right.scale);
  return sums * (distinct(*left.scale) * distinct(*right.scale));
}

/// `x` with its settings cut to size 1 along `axis`.
Quantized with_first_settings(const Quantized& x, std::int64_t axis) {
  Quantized cut = x.through([&](Value part) { return slice(part, axis, 0, 1); });
  cut.codes = x.codes;
  return cut;
}

std::optional<Value> integer_product(Rewriter& rewriter, Value old, const Quantized& left,
                                     const Quantized& right) {
  const std::int64_t last = old.rank() - 1;
  const bool may_wrap = old.element() != ElementType::int32 && left.codes.size(last) > exact_depth_max;
  if (may_wrap || !left.is_uniform_along(last) || !right.is_uniform_along(last - 1)) return std::nullopt;
  const Value product =
      multiply_codes(with_first_settings(left, last), with_first_settings(right, last - 1), old.element());
  return old.node().inputs.size() > 2 ? product + rewriter.renewed(old.input(2)) : product;
}

/// [batch, channels * window, result's spatial...]: what each place of the window sees. One axis at a time,
/// so that the parts are as many as the window's sides together.
Value patches_of(Value image, Value filler, const kernels::Window& window, const Shape& result) {
  Shape padded = image.shape();
  for (std::size_t i = 0; i < window.size.size(); ++i) {
    const std::int64_t reach =
        (result[i + 2] - 1) * window.strides[i] + (window.size[i] - 1) * window.dilations[i] + 1;
    padded[i + 2] = std::max(padded[i + 2] + window.padding_before[i], reach);
  }
  Value x = pad(image, filler, padded, joined({0, 0}, window.padding_before));
  for (std::int64_t i = 0; i < std::ssize(window.size); ++i) {
    std::vector<Value> taps;
    taps.reserve(window.size[i]);
    for (std::int64_t tap = 0; tap < window.size[i]; ++tap)
      taps.push_back(slice(x, i + 2, tap * window.dilations[i], result[i + 2], window.strides[i]));
    const Shape shape = with_size(taps.front().shape(), 1, x.size(1) * window.size[i]);
    x = reshape(concat(transformed(taps, [](Value tap) { return unsqueeze(tap, 2); }), 2), shape);
  }
  return x;
}

std::optional<Value> integer_convolution(Value old, const Quantized& image, const Quantized& weights) {
  const kernels::Convolution& convolution = *old.node().as<kernels::Convolution>();
  const kernels::Window& window = convolution.window;
  const std::int64_t groups = convolution.groups;
  const std::int64_t features = old.size(1) / groups;
  const std::int64_t depth = weights.codes.count() / old.size(1);
  bool suits = convolution.pass == kernels::Convolution::Pass::forward && depth <= exact_depth_max &&
               std::ranges::min(window.padding_before) >= 0 &&
               (old.element() != ElementType::float32 || features >= worthwhile_features_min);
  Quantized columns = image;
  Quantized rows = weights;
  for (std::int64_t axis = 0; suits && axis < old.rank(); ++axis) {
    suits = image.is_uniform_along(axis) && (axis == 0 || weights.is_uniform_along(axis));
    columns = with_first_settings(columns, axis);
    if (axis > 0) rows = with_first_settings(rows, axis);
  }
  if (!suits) return std::nullopt;

  const Value filler = columns.zero_point ? *columns.zero_point : scalar_like(image.codes, 0);
  columns = columns.through([](Value x) { return reshape(x, {-1}); });
  columns.codes =
      reshape(patches_of(image.codes, filler, window, old.shape()), {old.size(0), groups, depth, -1});
  rows = rows.through([&](Value x) { return reshape(x, {1, groups, features, -1}); });
  rows.codes = broadcast_to(rows.codes, with_size(rows.codes.shape(), 0, old.size(0)));
  return reshape(multiply_codes(rows, columns, old.element()), old.shape());
}

std::optional<Value> on_integers(Rewriter& rewriter, Value old) {
  const Node& node = old.node();
  // Integer convolutions are spelt in float64, which holds their sums exactly.
  if (node.as<kernels::Cast>() && old.input(0).element() == ElementType::float64) {
    const Value wide = viewed_by(rewriter.renewed(old.input(0)));
    const bool holds_sums = wide.node().as<kernels::Cast>() &&
                            wide.input(0).node().as<kernels::IntegerMatMul>() &&
                            old.input(0).node().as<kernels::Convolution>();
    return holds_sums ? std::optional{reshape(cast(wide.input(0), old.element()), old.shape())}
                      : std::nullopt;
  }
  const bool is_convolution = node.as<kernels::Convolution>() != nullptr;
  if (!is_convolution && !node.as<kernels::MatMul>()) return std::nullopt;
  const ElementType element = old.input(0).element();
  if (element != old.element() || byte_width(element) < 4 ||
      (is_integer(element) && element != ElementType::int32))
    return std::nullopt;
  const std::optional<Quantized> first = as_quantized(rewriter, old.input(0));
  const std::optional<Quantized> second = first ? as_quantized(rewriter, old.input(1)) : std::nullopt;
  if (!second || first->codes.count() == 0) return std::nullopt;
  if (!is_convolution) return integer_product(rewriter, old, *first, *second);
  const std::optional<Value> sums = integer_convolution(old, *first, *second);
  if (!sums || node.inputs.size() == 2) return sums;
  return *sums + along(rewriter.renewed(old.input(2)), 1, old.rank());
}

}  // namespace

Graph multiply_integers(Graph graph) {
  if (std::ranges::none_of(graph.nodes, [](const Node& node) { return is_code(node.type.element); }))
    return graph;
  return Rewriter::apply(std::move(graph), on_integers);
}

}  // namespace troupe::graph
