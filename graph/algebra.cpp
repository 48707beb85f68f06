#include "graph/algebra.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/elements.h"
#include "graph/inspect.h"
#include "graph/rewrite.h"

namespace troupe::graph {
namespace {

/// No formula of interest has more, and products of sums would grow without bound.
constexpr std::size_t terms_max = 2;

Polynomial plus(Polynomial left, const Polynomial& right, double factor) {
  for (const auto& [monomial, coefficient] : right) left[monomial] += factor * coefficient;
  return left;
}

Polynomial times(const Polynomial& left, const Polynomial& right) {
  Polynomial product;
  for (const auto& [left_monomial, left_coefficient] : left) {
    for (const auto& [right_monomial, right_coefficient] : right) {
      Monomial monomial = left_monomial;
      for (const auto& [atom, exponent] : right_monomial) monomial[atom] += exponent;
      product[monomial] += left_coefficient * right_coefficient;
    }
  }
  return product;
}

}  // namespace

Algebra::Algebra(const Graph& graph)
    : first_equivalents_(first_equivalents(graph)), readers_(graph.nodes.size()) {
  for (NodeIndex index = 0; index < std::ssize(graph.nodes); ++index) {
    if (first_equivalents_[index] != index) continue;
    for (const NodeIndex input : graph.nodes[index].inputs) ++readers_[first_equivalents_[input]];
  }
}

Polynomial Algebra::term(Value x, int depth) const {
  x = unbroadcast(x);
  if (const auto number = uniform_number(x)) return {{{}, *number}};
  return depth > 0 && readers_[atom(x)] == 1 ? expand(x, depth) : atomic(x);
}

Polynomial Algebra::expand(Value x, int depth) const {
  if (const auto* binary = x.node().as<kernels::Binary>()) {
    Polynomial expanded = expand_binary(x, binary->function, depth - 1);
    return expanded.size() <= terms_max ? expanded : atomic(x);
  }
  if (x.node().as<kernels::Cast>() && is_floating(x.input(0).element())) return term(x.input(0), depth - 1);
  if (is(x, UnaryFunction::negate)) return plus({}, term(x.input(0), depth - 1), -1);
  if (is(x, UnaryFunction::reciprocal)) return raise(x.input(0), -1, depth - 1);
  if (is(x, UnaryFunction::sqrt)) return raise(x.input(0), 0.5, depth - 1);
  return atomic(x);
}

Polynomial Algebra::expand_binary(Value x, BinaryFunction function, int depth) const {
  const Value left = x.input(0);
  const Value right = x.input(1);
  switch (function) {
    case BinaryFunction::add: return plus(term(left, depth), term(right, depth), 1);
    case BinaryFunction::subtract: return plus(term(left, depth), term(right, depth), -1);
    case BinaryFunction::multiply: return times(term(left, depth), term(right, depth));
    case BinaryFunction::divide: return times(term(left, depth), raise(right, -1, depth));
    case BinaryFunction::power: {
      const std::optional<double> exponent = uniform_number(right);
      return exponent && std::isfinite(*exponent) ? raise(left, *exponent, depth) : atomic(x);
    }
    default: return atomic(x);
  }
}

Polynomial Algebra::raise(Value base, double exponent, int depth) const {
  // Only a whole power distributes: the root of x * x is not x.
  if (exponent != std::round(exponent)) return atomic(base, exponent);
  const Polynomial expanded = term(base, depth);
  if (expanded.size() != 1) return atomic(base, exponent);
  Monomial monomial = expanded.begin()->first;
  for (auto& factor : monomial) factor.second *= exponent;
  return {{std::move(monomial), std::pow(expanded.begin()->second, exponent)}};
}

Polynomial Algebra::atomic(Value x, double exponent) const {
  return {{Monomial{{atom(unbroadcast(x)), exponent}}, 1}};
}

bool agree(const Polynomial& found, const Polynomial& expected, ElementType element) {
  const double tolerance = element == ElementType::float64   ? 1e-12
                           : element == ElementType::float32 ? 1e-5
                                                             : 1e-2;
  return std::ranges::equal(found, expected, [&](const auto& left, const auto& right) {
    return left.first == right.first &&
           std::abs(left.second - right.second) <= tolerance * std::abs(right.second);
  });
}

std::vector<Value> atoms_of(const Polynomial& polynomial, Builder& builder) {
  std::set<NodeIndex> indices;
  for (const auto& term : polynomial) {
    for (const auto& factor : term.first) indices.insert(factor.first);
  }
  return transformed(indices, [&](NodeIndex index) { return Value{builder, index}; });
}

}  // namespace troupe::graph
