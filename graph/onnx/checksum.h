#pragma once

#include <string>

#include "graph/model.h"

namespace troupe::graph {

/// Of all but the weights in the file that `load_onnx` read into `model`, in hexadecimal.
std::string checksum_of_graph(const Model& model);

}  // namespace troupe::graph
