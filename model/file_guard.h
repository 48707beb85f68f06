#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "troupe/dataset.h"
#include "troupe/observation.h"

namespace troupe::modeling {

/// The files that a job reads and writes. An empty path stands for none, and each `name` is for messages.
class FileGuard {
 public:
  FileGuard& reads(std::string name, std::filesystem::path path);

  FileGuard& reads(const Dataset& data);

  /// With their external data.
  FileGuard& reads_models(std::span<const std::filesystem::path> onnx_files);

  FileGuard& writes(std::string name, std::filesystem::path path);
  FileGuard& writes(const Observation& observation);

  /// A model alone may take the place of the model that it was made from.
  FileGuard& writes_model(std::string name, std::filesystem::path path);

  FileGuard& writes_adapter(const std::filesystem::path& folder);

  /// Throws Refusal if an output would replace an input or another output, however their paths are spelt.
  void check() const;

 private:
  struct File {
    std::string name;
    std::filesystem::path path;
    bool is_model = false;
  };

  void check_inputs_stay() const;
  void check_outputs_differ() const;

  std::vector<File> inputs_;
  std::vector<File> outputs_;
};

}  // namespace troupe::modeling
