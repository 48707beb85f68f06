#pragma once

#include <limits>
#include <span>
#include <string_view>

#include "graph/onnx/call.h"
#include "graph/onnx/limits.h"

namespace troupe::graph::importer {

struct Operator {
  std::string_view name;
  Results (*formula)(const Call&);

  /// Those that the formula heeds or may ignore, as "axis mode=edge|wrap". Any other is refused at loading,
  /// so that what a later opset adds cannot go unnoticed. Choices may be integers, and "to=element" takes an
  /// element type.
  std::string_view attributes = {};

  /// The inputs from here on are settings or statistics, and weights that feed them are never learned.
  std::size_t first_setting = std::numeric_limits<std::size_t>::max();

  /// How many of its first inputs may be sequences or optionals.
  std::size_t sequence_inputs = 0;
};

/// For either count of an Operator.
inline constexpr std::size_t every_input = std::numeric_limits<std::size_t>::max();

/// Null if troupe lacks it. ONNX's own domain is empty.
const Operator* find_operator(std::string_view name, std::string_view domain = {});

/// Describes each of the attributes that `known` cannot take.
std::vector<std::string> unsupported_attributes(const Operator& known, const Attributes& attributes);

// A file in operators/ for each.
std::span<const Operator> arithmetic_operators();
std::span<const Operator> attention_operators();
std::span<const Operator> control_operators();
std::span<const Operator> indexing_operators();
std::span<const Operator> layer_operators();
std::span<const Operator> product_operators();
std::span<const Operator> quantization_operators();
std::span<const Operator> random_operators();
std::span<const Operator> recurrent_operators();
std::span<const Operator> reduction_operators();
std::span<const Operator> region_operators();
std::span<const Operator> resampling_operators();
std::span<const Operator> selection_operators();
std::span<const Operator> sequence_operators();
std::span<const Operator> shape_operators();
std::span<const Operator> signal_operators();
std::span<const Operator> window_operators();

}  // namespace troupe::graph::importer
