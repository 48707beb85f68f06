#pragma once

#include <onnx/onnx_pb.h>

#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "io/file.h"

// Protobuf's wire format, read and written around the weights, which its own parser would hold in memory.
namespace troupe::graph::importer {

/// A run of bytes in a file.
struct Extent {
  std::size_t offset = 0;
  std::size_t size = 0;
};

using Extents = std::unordered_map<const onnx::TensorProto*, Extent>;

/// Parses all of `file` but the elements of its large tensors, and says where those lie.
Extents parse_around_weights(const io::InputFile& file, onnx::ModelProto& model);

/// Where an ONNX file says that its external data lies. There is none if it cannot be read.
std::set<std::string> data_locations(const std::filesystem::path& onnx_file);

/// The strings or serialised messages of a field, whether or not the library knows it.
std::vector<std::string> newer_field(const google::protobuf::Message& message, int number);

inline constexpr int node_metadata_field = 9;

/// The value for `key` in a message's `metadata_props`, which is its field `number`.
std::optional<std::string> metadata_of(const google::protobuf::Message& message, int number,
                                       std::string_view key);

void add_metadata(google::protobuf::Message& message, int number, const std::string& key,
                  const std::string& value);

/// Every tensor of a model, in an order that is the same for its copies.
std::vector<onnx::TensorProto*> tensors_of(onnx::ModelProto& model);

/// Serialised bytes, followed by room for a tensor's raw data.
struct Piece {
  std::string bytes;
  const onnx::TensorProto* tensor = nullptr;
  std::size_t room = 0;
};

/// Leaves room for the tensors in `sizes`, which hold no elements themselves. It takes `model` apart, but the
/// pieces' tensors still tell which was which.
std::vector<Piece> serialize_around_weights(
    onnx::ModelProto& model, const std::unordered_map<const onnx::TensorProto*, std::size_t>& sizes);

}  // namespace troupe::graph::importer
