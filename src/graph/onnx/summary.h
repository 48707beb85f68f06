#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "troupe/bytes.h"

namespace troupe::graph {

/// What an ONNX file holds, with types as the file declares them: "int4[576, 192]", "int64[batch, ?]".
struct OnnxSummary {
  struct Value {
    std::string name;
    std::string type;
  };

  struct Parameter {
    std::string name;
    std::string type;
    Bytes size;
    std::vector<std::string> module_paths;
  };

  std::string producer;
  std::int64_t opset = 0;
  std::vector<Value> inputs;
  std::vector<std::string> optional_inputs;  ///< Those that have a default.
  std::vector<Value> outputs;
  std::vector<Parameter> parameters;
  std::map<std::string, std::size_t> operators;  ///< How many nodes each has.
  std::string unsupported;  ///< A line for each thing that troupe lacks, after a newline.
};

/// Takes models that troupe cannot run too, and needs no data file. Throws Refusal for a damaged one.
OnnxSummary summarize_onnx(const std::filesystem::path& path);

}  // namespace troupe::graph
