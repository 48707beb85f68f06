#pragma once

#include "graph/onnx/call.h"

// Formulas for integers that plain arithmetic would get wrong.
namespace troupe::graph::importer {

/// `x` in the smallest of float32 and float64 that holds its type, or else in float64.
Value as_floating(Value x);

/// A cast that gives the nearest end of an integer type for a value beyond it. `x` is floating point or
/// int64, unless it has that type already.
Value saturate(Value x, ElementType element);

/// One result by two ways: `estimate` in float64, which lacks digits, and `wrapped` in integers, which lack
/// range. Gives the integer where `is_whole` holds and it did not wrap, and else the saturated estimate.
Value exact_or_saturated(Value estimate, Value wrapped, Value is_whole);

/// Truncated, and exact even where the sum is beyond the type.
Value integer_mean(Value x, const Axes& axes);

/// ONNX's Range, from scalars of one integer type.
Value integer_range(Value start, Value limit, Value delta);

}  // namespace troupe::graph::importer
