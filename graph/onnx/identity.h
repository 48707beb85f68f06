#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "graph/model.h"

// What an ONNX model consists of besides its parameters.
namespace troupe::graph {

/// The files of external data that an ONNX file names. There are none if it cannot be read.
std::vector<std::filesystem::path> data_files_of(const std::filesystem::path& onnx_file);

/// Of the operators, their attributes, and the constants too small to be parameters. Names, order, metadata
/// and where the weights lie do not count. It is 0 for a model that `load_onnx` did not give.
std::uint32_t checksum_of_operators(const Model& model);

/// Of all but the weights in the file that `load_onnx` read into `model`, in hexadecimal.
std::string checksum_of_graph(const Model& model);

}  // namespace troupe::graph
