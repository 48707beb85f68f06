#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "troupe/pipeline_options.h"

// What a file holds, and what a machine offers.
namespace troupe {

/// Types are as the file declares them: "int4[576, 192]", "int64[batch, ?]".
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

  std::filesystem::path file;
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
OnnxSummary inspect_onnx(const std::filesystem::path& path);

struct DeviceSummary {
  std::vector<Device> devices;            ///< With their capacities and threads.
  std::vector<std::string> descriptions;  ///< By device: a GPU's name, or a host device's threads.
  std::string why_no_gpu;                 ///< Empty if the machine has one.
};

/// The devices that a job with these options would get now.
DeviceSummary inspect_devices(const PipelineOptions& options = {});

/// Compares every kernel and link on the devices with the host, and returns whether all agree. `say` gets
/// each finding as a line.
bool check_devices(std::vector<Device> devices, const std::function<void(const std::string&)>& say);

/// Tables for people.
std::string to_string(const OnnxSummary& summary);
std::string to_string(const DeviceSummary& summary);

}  // namespace troupe
