// The formulas of operations.h that become primitives.

#include "graph/operations.h"

#include <algorithm>

#include "base/elements.h"
#include "base/errors.h"
#include "graph/inspect.h"

namespace troupe::graph {
namespace {

void require_floating(Value x) {
  if (!is_floating(x.element())) refuse("expected floating point, got {}", to_string(x.type()));
}

void require_number(Value x) {
  if (x.element() == ElementType::boolean) refuse("expected numbers, got {}", to_string(x.type()));
}

void require_same_element(Value first, Value second) {
  if (first.element() != second.element()) {
    refuse("element types must match, got {} and {}", to_string(first.type()), to_string(second.type()));
  }
}

void require_same_rank(Value first, Value second) {
  if (first.rank() != second.rank()) {
    refuse("ranks must match, got {} and {}", to_string(first.shape()), to_string(second.shape()));
  }
}

void require_same_but_for(std::int64_t axis, Value first, Value second) {
  require_same_element(first, second);
  require_same_rank(first, second);
  if (with_size(second.shape(), axis, first.size(axis)) != first.shape()) {
    refuse("{} and {} may differ only along axis {}", to_string(first.shape()), to_string(second.shape()),
           axis);
  }
}

Value as_indices(Value x) {
  if (!is_integer(x.element())) refuse("indices must be integers, got {}", to_string(x.type()));
  return cast(x, ElementType::int64);
}

/// The one number for each position on the last axis that `x` broadcasts from.
Value along_last_axis(Value x, std::int64_t size) {
  if (x.rank() > 0 && x.count() != x.size(-1)) {
    refuse("{} must vary along its last axis alone", to_string(x.shape()));
  }
  return broadcast_to(reshape(x, {x.count()}), {size});
}

Shape stack_shape(Value matrices) { return {matrices.shape().begin(), matrices.shape().end() - 2}; }

void require_window(const kernels::Window& window, Value image) {
  require_floating(image);
  const std::int64_t axes = image.rank() - 2;
  if (axes < 1 || axes > 3) refuse("expected 1 to 3 spatial axes, got {}", to_string(image.shape()));
  for (const Shape* list : {&window.size, &window.strides, &window.dilations, &window.padding_before}) {
    if (std::ssize(*list) != axes) {
      refuse("the window's {} does not suit the spatial axes of {}", to_string(*list),
             to_string(image.shape()));
    }
    if (list != &window.padding_before && std::ranges::min(*list) < 1) {
      refuse("a window's sizes, strides and dilations must be positive, got {}", to_string(*list));
    }
  }
}

void require_convolution(const kernels::Convolution& convolution, const Shape& image, const Shape& weights,
                         const Shape& result) {
  const std::int64_t groups = convolution.groups;
  const bool suits = weights.size() == image.size() && result.size() == image.size() && groups > 0 &&
                     image[0] == result[0] && image[1] % groups == 0 && image[1] / groups == weights[1] &&
                     result[1] == weights[0] && weights[0] % groups == 0 &&
                     Shape(weights.begin() + 2, weights.end()) == convolution.window.size;
  if (!suits) {
    refuse("the weights {} in {} groups with the window {} do not lead from {} to {}", to_string(weights),
           groups, to_string(convolution.window.size), to_string(image), to_string(result));
  }
}

}  // namespace

Value unary(UnaryFunction function, Value x) {
  function <= UnaryFunction::relu ? require_number(x) : require_floating(x);
  return x.builder().add(kernels::Unary{function}, {x}, x.type());
}

Value binary(BinaryFunction function, Value left, Value right) {
  using enum BinaryFunction;
  require_same_element(left, right);
  const bool shifts = function == shift_left || function == shift_right;
  if (function < bit_and || shifts) require_number(left);
  if (function >= bit_and && function <= shift_right && is_floating(left.element())) {
    refuse("expected integers, got {}", to_string(left.type()));
  }
  const Shape shape = broadcast_shapes(left.shape(), right.shape());
  return left.builder().add(
      kernels::Binary{function}, {broadcast_to(left, shape), broadcast_to(right, shape)},
      {kernels::is_comparison(function) ? ElementType::boolean : left.element(), shape});
}

Value select(Value condition, Value if_true, Value if_false) {
  if (condition.element() != ElementType::boolean) {
    refuse("a condition must be bool, got {}", to_string(condition.type()));
  }
  require_same_element(if_true, if_false);
  const Shape shape =
      broadcast_shapes(condition.shape(), broadcast_shapes(if_true.shape(), if_false.shape()));
  return condition.builder().add(
      kernels::Select{},
      {broadcast_to(condition, shape), broadcast_to(if_true, shape), broadcast_to(if_false, shape)},
      {if_true.element(), shape});
}

Value cast(Value x, ElementType element) {
  return x.element() == element ? x : x.builder().add(kernels::Cast{}, {x}, {element, x.shape()});
}

Value bitcast(Value x, ElementType element) {
  if (byte_width(element) != byte_width(x.element()))
    refuse("{} and {} differ in width", to_string(x.element()), to_string(element));
  if (element == x.element() || element == ElementType::boolean) return cast(x, element);
  return x.builder().add(kernels::Bitcast{}, {x}, {element, x.shape()});
}

Value pad(Value x, Value filler, Shape shape, Shape before, Shape step) {
  require_same_element(x, filler);
  filler = reshape(filler, {});
  if (step.empty()) step.assign(x.rank(), 1);
  bool fits = std::ssize(shape) == x.rank() && before.size() == shape.size() && step.size() == shape.size();
  if (fits && x.count() == 0) return broadcast_to(filler, shape);
  for (std::int64_t axis = 0; fits && axis < x.rank(); ++axis) {
    fits = step[axis] > 0 && before[axis] >= 0 && before[axis] < shape[axis] &&
           x.size(axis) - 1 <= (shape[axis] - 1 - before[axis]) / step[axis];
  }
  if (!fits) {
    refuse("{} does not fit into {} from {} in steps of {}", to_string(x.shape()), to_string(shape),
           to_string(before), to_string(step));
  }
  if (shape == x.shape()) return x;
  return x.builder().add(kernels::Pad{std::move(before), std::move(step)}, {x, filler},
                         {x.element(), std::move(shape)});
}

Value concat(const std::vector<Value>& parts, std::int64_t axis) {
  if (parts.empty()) refuse("there is nothing to concatenate");
  const Value first = parts.front();
  axis = normalize_axis(axis, first.rank());
  std::vector<Value> filled;
  std::int64_t size = 0;
  for (const Value part : parts) {
    require_same_but_for(axis, first, part);
    if (part.size(axis) > 0) filled.push_back(part);
    size += part.size(axis);
  }
  if (filled.size() == 1) return filled.front();
  return first.builder().add(kernels::Concat{axis}, filled,
                             {first.element(), with_size(first.shape(), axis, size)});
}

Value gather_elements(Value data, Value indices, std::int64_t axis, bool wraps) {
  require_same_rank(data, indices);
  axis = normalize_axis(axis, data.rank());
  const Shape shape = broadcast_shapes(with_size(data.shape(), axis, 1), indices.shape());
  return data.builder().add(
      kernels::Gather{axis, wraps},
      {broadcast_to(data, with_size(shape, axis, data.size(axis))), broadcast_to(as_indices(indices), shape)},
      {data.element(), shape});
}

Value gather(Value data, Value indices, std::int64_t axis) {
  axis = normalize_axis(axis, data.rank());
  indices = as_indices(indices);
  Shape shape = data.shape();
  shape.insert(shape.erase(shape.begin() + axis), indices.shape().begin(), indices.shape().end());

  const std::int64_t size = data.size(axis);
  const std::optional<double> only = indices.count() == 1 ? uniform_number(indices) : std::nullopt;
  if (only && *only >= -static_cast<double>(size) && *only < static_cast<double>(size)) {
    return reshape(slice(data, axis, (static_cast<std::int64_t>(*only) + size) % size, 1), std::move(shape));
  }
  return reshape(gather_elements(data, along(indices, axis, data.rank()), axis), std::move(shape));
}

Value scatter_elements(Value data, Value indices, Value updates, std::int64_t axis, Reduction reduction) {
  axis = normalize_axis(axis, data.rank());
  require_same_but_for(axis, data, updates);
  indices = broadcast_to(as_indices(indices), updates.shape());
  if (updates.count() == 0) return data;
  return data.builder().add(kernels::Scatter{axis, reduction}, {data, indices, updates}, data.type());
}

Value reduce(Reduction reduction, Value x, Axes axes) {
  ensure(reduction != Reduction::replace, "only a scatter replaces");
  if (reduction == Reduction::sum || reduction == Reduction::product) require_number(x);
  axes = ascending(std::move(axes), x.rank());
  std::erase_if(axes, [&](std::int64_t axis) { return x.size(axis) == 1; });
  if (axes.empty()) return x;
  TensorType type = x.type();
  for (const std::int64_t axis : axes) type.shape[axis] = 1;
  return x.builder().add(kernels::Reduce{reduction, std::move(axes)}, {x}, std::move(type));
}

Value mean(Value x, const Axes& axes) {
  // A sum soon overflows float16, and neither half type holds every count.
  const Value total = sum(widen(x), axes);
  std::int64_t count = 1;
  for (const std::int64_t axis : axes) count *= x.size(axis);
  return count == 1 ? x : cast(total / count, x.element());
}

Value arg_reduce(Reduction reduction, Value x, std::int64_t axis, bool prefers_last) {
  ensure(reduction == Reduction::minimum || reduction == Reduction::maximum,
         "only an extreme has a position");
  axis = normalize_axis(axis, x.rank());
  if (x.size(axis) == 0) refuse("axis {} of {} is empty, so it has no extreme", axis, to_string(x.shape()));
  return x.builder().add(kernels::ArgReduce{reduction, axis, prefers_last}, {x},
                         {ElementType::int64, with_size(x.shape(), axis, 1)});
}

Value scan(Reduction reduction, Value x, std::int64_t axis) {
  ensure(reduction == Reduction::sum || reduction == Reduction::product, "a scan sums or multiplies");
  require_number(x);
  return x.builder().add(kernels::Scan{reduction, normalize_axis(axis, x.rank())}, {x}, x.type());
}

Value sort_positions(Value x, std::int64_t axis, bool descending) {
  return x.builder().add(kernels::Sort{normalize_axis(axis, x.rank()), descending}, {x},
                         {ElementType::int64, x.shape()});
}

Value softmax(Value x, std::int64_t axis, bool logarithm) {
  require_floating(x);
  x = move_axis(x, axis, -1);
  return move_axis(x.builder().add(kernels::Softmax{logarithm}, {x}, x.type()), -1, axis);
}

Value normalize(kernels::Normalize kind, Value x, Value scale, std::optional<Value> bias) {
  require_floating(x);
  std::vector inputs{x, along_last_axis(scale, x.size(-1))};
  if (bias) inputs.push_back(along_last_axis(*bias, x.size(-1)));
  for (const Value input : inputs) require_same_element(x, input);
  return x.builder().add(kind, inputs, x.type());
}

Value matmul(Value left, Value right, std::optional<Value> addend) {
  require_number(left);
  require_same_element(left, right);
  if (addend) require_same_element(left, *addend);
  if (left.rank() == 0 || right.rank() == 0 || left.size(-1) != right.size(right.rank() == 1 ? 0 : -2)) {
    refuse("inner dimensions must match, got {} and {}", to_string(left.shape()), to_string(right.shape()));
  }
  if (left.rank() == 1 || right.rank() == 1) {
    const Value product = right.rank() == 1 ? squeeze(matmul(left, unsqueeze(right, 1)), -1)
                                            : squeeze(matmul(unsqueeze(left, 0), right), -2);
    return addend ? product + broadcast_to(*addend, product.shape()) : product;
  }

  const std::int64_t inner = left.size(-1);
  const std::int64_t columns = right.size(-1);
  std::int64_t rows = left.size(-2);
  Shape stack = broadcast_shapes(stack_shape(left), stack_shape(right));
  const Shape shape = joined(stack, {rows, columns});
  // A stack of one keeps its shape, so that attention is recognised for any number of rows.
  if (element_count(stack_shape(right)) == 1 && stack != stack_shape(right)) {
    rows *= element_count(stack);
    stack.clear();
    left = reshape(left, {rows, inner});
    right = reshape(right, {inner, columns});
  }

  const Shape product_shape = joined(stack, {rows, columns});
  std::vector inputs{broadcast_to(left, joined(stack, {rows, inner})),
                     broadcast_to(right, joined(stack, {inner, columns}))};
  if (addend) inputs.push_back(reshape(broadcast_to(*addend, shape), product_shape));
  return reshape(left.builder().add(kernels::MatMul{}, inputs, {left.element(), product_shape}), shape);
}

Value convolve(const kernels::Convolution& convolution, const std::vector<Value>& inputs, Shape shape) {
  using enum kernels::Convolution::Pass;
  ensure(inputs.size() == 2 || (inputs.size() == 3 && convolution.pass == forward),
         "a convolution has two inputs, and a forward one perhaps a bias");
  for (const Value input : inputs) require_same_element(inputs[0], input);
  require_window(convolution.window, inputs[0]);
  const Shape& first = inputs[0].shape();
  const Shape& second = inputs[1].shape();
  switch (convolution.pass) {
    case forward: require_convolution(convolution, first, second, shape); break;
    case image_gradient: require_convolution(convolution, shape, second, first); break;
    case weight_gradient: require_convolution(convolution, first, shape, second); break;
  }
  if (inputs.size() == 3 && inputs[2].shape() != Shape{shape[1]}) {
    refuse("the bias {} does not suit {} features", to_string(inputs[2].shape()), shape[1]);
  }
  return inputs[0].builder().add(convolution, inputs, {inputs[0].element(), std::move(shape)});
}

Value pool(const kernels::Pool& pool, Value image, const Shape& spatial_shape) {
  require_window(pool.window, image);
  ensure(spatial_shape.size() == pool.window.size.size(), "a pool keeps the number of spatial axes");
  TensorType type{image.element(), joined({image.size(0), image.size(1)}, spatial_shape)};
  if (pool.kind == kernels::Pool::Kind::position_of_maximum) type.element = ElementType::int64;
  return image.builder().add(pool, {image}, std::move(type));
}

}  // namespace troupe::graph
