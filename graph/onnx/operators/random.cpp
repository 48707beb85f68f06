// Random numbers. They follow from the job's seed and the node's place, as a Dropout's do.

#include <numbers>

#include "graph/onnx/operators.h"

namespace troupe::graph::importer {
namespace {

Value uniform_between(const Call& call, const Shape& shape) {
  const double low = call.real("low", 0);
  return call.uniform(shape) * (call.real("high", 1) - low) + low;
}

/// By Box and Muller. Both numbers of a pair come from one draw, which an expression has no more of.
Value normal(const Call& call, const Shape& shape) {
  const std::vector<Value> pair = chunks(call.uniform(joined(shape, {2})), -1, 2);
  const Value standard =
      sqrt(log(1 - pair[0]) * -2) * unary(UnaryFunction::cos, pair[1] * (2 * std::numbers::pi));
  return reshape(standard, shape) * call.real("scale", 1) + call.real("mean", 0);
}

using Distribution = Value (*)(const Call&, const Shape&);

template <Distribution draw>
Results random_of_shape(const Call& call) {
  return cast(draw(call, call.integers("shape")), call.element("dtype", ElementType::float32));
}

template <Distribution draw>
Results random_like(const Call& call) {
  return cast(draw(call, call[0].shape()), call.element("dtype", call[0].element()));
}

Results bernoulli(const Call& call) {
  const Value chances = widen(call[0]);
  return cast(less(cast(call.uniform(chances.shape()), chances.element()), chances),
              call.element("dtype", call[0].element()));
}

/// A sample is the number of classes whose running total of weight it has passed.
Results multinomial(const Call& call) {
  require_rank(call[0], 2, 2);
  const std::int64_t samples = checked_extent("sample_size", call.integer("sample_size", 1), 1);
  const Value totals = unsqueeze(scan(Reduction::sum, softmax(widen(call[0]), 1), 1), 1);
  const Value whole = slice(totals, 2, totals.size(2) - 1, 1);
  const Value drawn = cast(call.uniform({totals.size(0), samples, 1}), totals.element()) * whole;
  const Value classes = sum(cast(less_equal(totals, drawn) & less(totals, whole), ElementType::int64), {2});
  return cast(squeeze(classes, 2), call.element("dtype", ElementType::int32));
}

constexpr Operator random_table[] = {
    {"Bernoulli", bernoulli, "dtype=element seed", 0},
    {"Multinomial", multinomial, "dtype=element sample_size seed", 0},
    {"RandomNormal", random_of_shape<normal>, "dtype=element mean scale seed shape"},
    {"RandomNormalLike", random_like<normal>, "dtype=element mean scale seed"},
    {"RandomUniform", random_of_shape<uniform_between>, "dtype=element high low seed shape"},
    {"RandomUniformLike", random_like<uniform_between>, "dtype=element high low seed"},
};

}  // namespace

std::span<const Operator> random_operators() { return random_table; }

}  // namespace troupe::graph::importer
