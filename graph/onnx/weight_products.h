#pragma once

#include "graph/onnx/onnx_model.h"

// Where a file multiplies by a stored matrix or looks rows up in one, whatever shapes it will be given.
namespace troupe::graph::importer {

struct WeightProduct {
  std::size_t step = 0;
  std::string module;  ///< Its path in the exported module, or else the node's name.
  std::int64_t inputs = 0;
  std::int64_t outputs = 0;
  std::optional<ParameterIndex> weight;   ///< Absent if the file has it quantised.
  std::optional<ParameterIndex> storage;  ///< The weight, or its codes.
  bool has_inputs_first = false;          ///< The parameter is [inputs, outputs].
  bool owns_weight = false;               ///< Nothing else reads the parameter.
  bool is_output_projection = false;

  bool has_weight_of(const WeightProduct& other) const {
    return step == other.step || (storage && storage == other.storage);
  }
};

/// Of MatMul, Gemm and MatMulNBits, in their order. Those in loops and local functions are left out.
std::vector<WeightProduct> find_weight_products(const OnnxModel& model);

/// The floating-point matrices whose rows are looked up.
std::vector<ParameterIndex> find_tables(const OnnxModel& model);

}  // namespace troupe::graph::importer
