// The constants and views of operations.h.

#include <algorithm>
#include <array>
#include <numeric>

#include "base/errors.h"
#include "graph/inspect.h"
#include "kernels/kernel.h"

namespace troupe::graph {
namespace {

/// The view that `x` is, if the next may take its place. Reaching into another origin would make a stage ask
/// for a value that its model nodes do not read.
template <class View>
const View* mergeable_view(Value x) {
  return x.node().origin == x.builder().origin() ? x.node().as<View>() : nullptr;
}

}  // namespace

Tensor cast_tensor(const Tensor& tensor, ElementType element) {
  if (tensor.element() == element) return tensor;
  const kernels::Call call{
      kernels::Cast{}, {kernels::Operand::dense(tensor.type())}, {element, tensor.shape()}};
  return kernels::evaluate(call, std::array{tensor.bytes().data()});
}

Value scalar(Builder& builder, ElementType element, double number) {
  return builder.literal(cast_tensor(Tensor::of<double>({}, {number}), element));
}

Value full(Builder& builder, const TensorType& type, double number) {
  return broadcast_to(scalar(builder, type.element, number), type.shape);
}

Value iota(Builder& builder, std::int64_t count, ElementType element) {
  return builder.add(kernels::Iota{}, {}, {element, {count}});
}

std::optional<double> uniform_number(Value x) {
  x = viewed_by(x);
  const auto* literal = x.node().as<Literal>();
  if (!literal || x.count() != 1) return std::nullopt;
  return cast_tensor(literal->tensor, ElementType::float64).values<double>()[0];
}

Value random_key(Builder& builder) { return builder.input(random_key_input, {ElementType::int64, {3}}); }

Value random_uniform(Builder& builder, const Shape& shape, std::int64_t rows, std::int64_t draw) {
  const std::int64_t count = element_count(shape);
  // What cannot hold the rows is drawn alike for every micro-batch.
  const std::int64_t elements_per_row = rows > 0 && count % rows == 0 ? count / rows : 0;
  const kernels::Random random{(std::int64_t{builder.origin()} << 32) + draw, elements_per_row};
  return builder.add(random, {random_key(builder)}, {ElementType::float32, shape});
}

Value reshape(Value x, Shape shape) {
  const Shape asked = shape;
  if (const auto free = std::ranges::find(shape, -1); free != shape.end()) {
    *free = 1;
    const std::int64_t rest = element_count(shape);
    if (rest == 0) refuse("the -1 in {} could stand for any size", to_string(asked));
    *free = x.count() / rest;
  }
  if (element_count(shape) != x.count()) {
    refuse("{} cannot be reshaped to {}", to_string(x.shape()), to_string(asked));
  }
  if (shape != x.shape() && mergeable_view<Reshape>(x)) x = x.input(0);
  if (shape == x.shape()) return x;
  return x.builder().add(Reshape{}, {x}, {x.element(), std::move(shape)});
}

Value transpose(Value x, Axes permutation) {
  for (std::int64_t& axis : permutation) axis = normalize_axis(axis, x.rank());
  if (!std::ranges::is_permutation(permutation, all_axes(x))) {
    refuse("{} is not an order of the axes of {}", to_string(permutation), to_string(x.shape()));
  }
  if (std::ranges::is_sorted(permutation)) return x;
  if (const auto* inner = mergeable_view<Transpose>(x)) {
    for (std::int64_t& axis : permutation) axis = inner->permutation[axis];
    return transpose(x.input(0), std::move(permutation));
  }
  Shape shape = transformed(permutation, [&](std::int64_t axis) { return x.size(axis); });
  return x.builder().add(Transpose{std::move(permutation)}, {x}, {x.element(), std::move(shape)});
}

Value swap_axes(Value x, std::int64_t first, std::int64_t second) {
  Axes order = all_axes(x);
  std::swap(order[normalize_axis(first, x.rank())], order[normalize_axis(second, x.rank())]);
  return transpose(x, std::move(order));
}

Value move_axis(Value x, std::int64_t from, std::int64_t to) {
  from = normalize_axis(from, x.rank());
  to = normalize_axis(to, x.rank());
  Axes order = all_axes(x);
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return transpose(x, std::move(order));
}

Value unsqueeze(Value x, std::int64_t axis) {
  Shape shape = x.shape();
  shape.insert(shape.begin() + normalize_axis(axis, x.rank() + 1), 1);
  return reshape(x, std::move(shape));
}

Value squeeze(Value x, std::int64_t axis) {
  if (x.size(axis) != 1) refuse("axis {} of {} does not have size 1", axis, to_string(x.shape()));
  Shape shape = x.shape();
  shape.erase(shape.begin() + normalize_axis(axis, x.rank()));
  return reshape(x, std::move(shape));
}

Value broadcast_to(Value x, const Shape& shape) {
  if (broadcast_shapes(x.shape(), shape) != shape) {
    refuse("{} does not broadcast to {}", to_string(x.shape()), to_string(shape));
  }
  if (x.shape() == shape) return x;
  if (mergeable_view<Broadcast>(x)) x = x.input(0);
  Shape aligned = x.shape();
  aligned.insert(aligned.begin(), shape.size() - aligned.size(), 1);
  x = reshape(x, std::move(aligned));
  return x.shape() == shape ? x : x.builder().add(Broadcast{}, {x}, {x.element(), shape});
}

Value slice(Value x, std::int64_t axis, std::int64_t start, std::int64_t count, std::int64_t step) {
  axis = normalize_axis(axis, x.rank());
  const std::int64_t size = x.size(axis);
  if (count <= 1 && step != 0) step = 1;
  const auto fits = [&] {
    if (start < 0 || start >= size) return false;
    return step > 0 ? count - 1 <= (size - 1 - start) / step : 1 - count >= start / step;
  };
  if (step == 0 || count < 0 || (count > 0 && !fits())) {
    refuse("axis {} of {} does not have {} elements from {} in steps of {}", axis, to_string(x.shape()),
           count, start, step);
  }
  if (count == size && step == 1) return x;

  TensorType type{x.element(), with_size(x.shape(), axis, count)};
  Slice view{Shape(x.rank(), 0), Shape(x.rank(), 1)};
  if (const auto* inner = mergeable_view<Slice>(x)) {
    view = *inner;
    x = x.input(0);
  }
  view.start[axis] += start * view.step[axis];
  view.step[axis] = count > 1 ? step * view.step[axis] : 1;
  return x.builder().add(std::move(view), {x}, std::move(type));
}

Value flip(Value x, std::int64_t axis) { return slice(x, axis, x.size(axis) - 1, x.size(axis), -1); }

Value along(Value list, std::int64_t axis, std::int64_t rank) {
  return reshape(list, with_size(Shape(rank, 1), normalize_axis(axis, rank), list.count()));
}

Axes all_axes(Value x) {
  Axes axes(x.rank());
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

Axes ascending(Axes axes, std::int64_t rank) {
  for (std::int64_t& axis : axes) axis = normalize_axis(axis, rank);
  std::ranges::sort(axes);
  if (std::ranges::adjacent_find(axes) != axes.end()) refuse("the axes {} repeat", to_string(axes));
  return axes;
}

}  // namespace troupe::graph
