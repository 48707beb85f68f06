#include "graph/inspect.h"

#include <vector>

namespace troupe::graph {

Axes inverse_order(const Axes& permutation) {
  Axes inverse(permutation.size());
  for (std::int64_t axis = 0; axis < std::ssize(permutation); ++axis) inverse[permutation[axis]] = axis;
  return inverse;
}

bool is(Value x, UnaryFunction function) {
  const auto* unary = x.node().as<kernels::Unary>();
  return unary && unary->function == function;
}

bool is(Value x, BinaryFunction function) {
  const auto* binary = x.node().as<kernels::Binary>();
  return binary && binary->function == function;
}

Value unbroadcast(Value x) {
  while (x.node().as<Broadcast>()) x = x.input(0);
  return x;
}

Value viewed_by(Value x) {
  while (x.node().is_view()) x = x.input(0);
  return x;
}

Value rearranged_by(Value x) {
  while (only_rearranges(x.node())) x = x.input(0);
  return x;
}

Layout layout_of(Value x) {
  std::vector<const Node*> views;
  for (; x.node().is_view(); x = x.input(0)) views.push_back(&x.node());
  Layout layout = Layout::dense(x.type());
  for (; !views.empty(); views.pop_back()) {
    layout = view_layout(*views.back(), layout).value_or(Layout::dense(views.back()->type));
  }
  return layout;
}

std::optional<Value> guarded_softmax(Value x) {
  if (!x.node().as<kernels::Select>()) return std::nullopt;
  const Value condition = x.input(0);
  const Value kept = x.input(1);
  const auto* softmax = kept.node().as<kernels::Softmax>();
  const bool guards = softmax && !softmax->logarithm && is(condition, BinaryFunction::equal) &&
                      condition.node().inputs == std::vector{kept.index(), kept.index()} &&
                      uniform_number(x.input(2)) == 0;
  return guards ? std::optional{kept} : std::nullopt;
}

}  // namespace troupe::graph
