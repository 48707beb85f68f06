#pragma once

#include <filesystem>
#include <map>
#include <span>

#include "pipeline/plan/profile.h"

// ONNX Runtime's node statistics CSV. `keys` has each model node's.
namespace troupe::pipeline {

struct NodeStatistics {
  std::map<graph::Origin, NodeSizes> matched;
  std::size_t row_count = 0;
  std::size_t matched_row_count = 0;
};

/// Throws Refusal, naming the line, for a row that is not a key and four numbers.
NodeStatistics read_node_statistics(const std::filesystem::path& path, std::span<const std::string> keys);

std::string node_statistics_csv(std::span<const NodeSizes> sizes, std::span<const std::string> keys);

}  // namespace troupe::pipeline
