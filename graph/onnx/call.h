#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/errors.h"
#include "graph/inspect.h"
#include "graph/onnx/attributes.h"
#include "graph/onnx/control.h"
#include "graph/operations.h"

namespace troupe::graph::importer {

/// One use of an operator: what its formula is given. It refuses what is missing or of the wrong kind.
struct Call {
  Builder& builder;
  std::int64_t opset;
  std::int64_t rows;  ///< Of the micro-batch.
  std::vector<std::optional<Value>> inputs;
  std::size_t output_count;  ///< Up to the last that has a name.
  const Attributes& attributes;
  std::function<Value(TensorIndex)> stored;
  bool evaluating = false;              ///< See Binding.
  std::set<std::size_t> packed_inputs;  ///< Those of a type such as int4, which come as int8 or uint8.
  Control* control = nullptr;           ///< Null unless the node is in a file.
  std::optional<std::size_t> body;
  bool is_from_pytorch = false;

  Value operator[](std::size_t position) const;
  std::optional<Value> optional(std::size_t position) const;
  std::vector<Value> all_inputs() const;

  Sequences& sequences() const;
  const Sequence& sequence(std::size_t position) const;

  /// Lowers the node's body for these inputs, and refuses fewer than `outputs_min` results.
  std::vector<Value> repeat(const std::vector<Value>& body_inputs, std::size_t outputs_min) const;

  /// Marks costly work that comes before a size that it decides, so that it is done only once.
  Value keep(Value value) const { return control != nullptr ? control->keep(value) : value; }

  /// New random numbers in [0, 1), as float32.
  Value uniform(const Shape& shape) const;

  bool has(std::string_view attribute) const { return attributes.contains(attribute); }
  std::int64_t integer(std::string_view attribute) const;
  std::int64_t integer(std::string_view attribute, std::int64_t fallback) const;
  bool flag(std::string_view attribute, bool fallback = false) const {
    return integer(attribute, fallback) != 0;
  }
  double real(std::string_view attribute, double fallback) const;
  std::string text(std::string_view attribute, std::string_view fallback) const;
  ElementType element(std::string_view attribute, ElementType fallback) const;
  Value tensor(std::string_view attribute) const;

  // Lists are empty if they are left out.
  Shape integers(std::string_view attribute) const;
  std::vector<double> reals(std::string_view attribute) const;
  std::vector<std::string> texts(std::string_view attribute) const;

  /// A list that older opsets give as an attribute, and newer ones as an input.
  Shape integers(std::string_view attribute, std::size_t position) const;
};

/// A formula's outputs. It gives all that the operator has, and the unused ones are pruned.
struct Results {
  Results(Value only) : values{only} {}
  Results(std::initializer_list<Value> several) : values(several) {}
  Results(std::vector<Value> several) : values(std::move(several)) {}

  std::vector<Value> values;
};

// These need a value while lowering; see Builder::decide.
Shape integers_of(Value value);
std::int64_t integer_of(Value value, std::optional<double> guess = {});
std::vector<double> reals_of(Value value);
double real_of(Value value);

/// Literals of one axis.
Value list_of(Builder& builder, const Shape& integers);
Value list_of(Builder& builder, const std::vector<double>& reals, ElementType element);

/// The sizes of the axes from `begin` up to `end`.
Shape sizes(Value x, std::int64_t begin, std::int64_t end);

/// A view of `x` as a matrix whose columns are the axes from `axis` on.
Value flatten(Value x, std::int64_t axis);

/// The row-major positions of the elements that are not 0.
Value positions_of_true(Value x);

/// Slices of these lengths, which must fill the axis.
std::vector<Value> split_along(Value x, std::int64_t axis, const Shape& lengths);

/// `count` equal slices of an axis.
std::vector<Value> chunks(Value x, std::int64_t axis, std::int64_t count);

void require_rank(Value x, std::int64_t lowest, std::int64_t highest);

/// Refuses more than rank_max axes, and a size that overflows.
void require_within_limits(Value x);
/// Refuses a list that does not have `count` entries.
void require_count(std::string_view list, std::size_t given, std::size_t count);

/// Refuses a size or padding outside `lowest` to extent_max, so that sums and products of them cannot
/// overflow.
std::int64_t checked_extent(std::string_view what, std::int64_t extent, std::int64_t lowest);

// A kernel computes float16 and bfloat16 in float32 and rounds once. A formula of several kernels, or with a
// constant that 16 bits do not hold, would round or overflow in between, so it goes through these.

using Formula = Results (*)(const Call&);

/// If the first input has 16 bits, applies `formula` in float32 and rounds its floating-point results.
Results apply_widened(Formula formula, const Call& call);

/// The same, for a table of operators.
template <Formula formula>
Results in_float32(const Call& call) {
  return apply_widened(formula, call);
}

inline std::optional<Value> widen_optional(std::optional<Value> x) {
  return x ? std::optional{widen(*x)} : std::nullopt;
}

}  // namespace troupe::graph::importer
