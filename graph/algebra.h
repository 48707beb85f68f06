#pragma once

#include <map>
#include <vector>

#include "graph/builder.h"

namespace troupe::graph {

/// Exponents by atom. An atom is a value that is not taken apart, named by its first equivalent.
using Monomial = std::map<NodeIndex, double>;

/// Coefficients by monomial.
using Polynomial = std::map<Monomial, double>;

/// Multiplies out arithmetic, so that a formula is known however an exporter ordered, grouped and spelt it:
/// x / sqrt(v), x * reciprocal(sqrt(v)) and pow(v, -0.5) * x are one polynomial. It sees through broadcasts
/// and casts between floating types, and does a bounded amount of work for each question.
class Algebra {
 public:
  explicit Algebra(const Graph& graph);

  NodeIndex atom(Value x) const { return first_equivalents_[x.index()]; }

  /// `x` in terms of the values that are read more than once, or are no arithmetic.
  Polynomial term(Value x) const { return term(x, depth_max); }

  /// The same, but takes `x` itself apart however often it is read.
  Polynomial expand(Value x) const { return expand(x, depth_max); }

 private:
  static constexpr int depth_max = 7;

  Polynomial term(Value x, int depth) const;
  Polynomial expand(Value x, int depth) const;
  Polynomial expand_binary(Value x, kernels::BinaryFunction function, int depth) const;
  Polynomial raise(Value base, double exponent, int depth) const;
  Polynomial atomic(Value x, double exponent = 1) const;

  std::vector<NodeIndex> first_equivalents_;
  std::vector<int> readers_;  ///< By atom; equivalent readers count as one.
};

/// Whether they are the same, to the digits that constants of `element` are written with.
bool agree(const Polynomial& found, const Polynomial& expected, ElementType element);

/// In the order of the graph, so that each comes after those it is computed from.
std::vector<Value> atoms_of(const Polynomial& polynomial, Builder& builder);

}  // namespace troupe::graph
