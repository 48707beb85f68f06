#pragma once

#include <onnx/onnx_pb.h>

#include <optional>
#include <string>
#include <vector>

namespace troupe::graph::importer {

/// What a saved model's metadata says of its initializers, so that it trains again as it did.
struct WeightRecord {
  std::vector<std::string> parameters;
  std::vector<std::string> buffers;
  std::vector<std::vector<std::string>> ties;  ///< Each is one weight. All other initializers are apart.
};

std::optional<WeightRecord> read_record(const onnx::ModelProto& model);

/// Replaces any that the model has.
void write_record(const WeightRecord& record, onnx::ModelProto& model);

}  // namespace troupe::graph::importer
