#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "io/file.h"

namespace troupe::graph::importer {

/// A file of external data, which need not exist until it is read.
class DataFile {
 public:
  /// Throws Refusal if `location` leads out of the model's folder.
  DataFile(std::filesystem::path model, std::string location, bool stays_open);

  /// Throws Refusal if the file cannot be read.
  std::shared_ptr<const io::InputFile> open() const;

 private:
  std::filesystem::path resolve() const;

  std::filesystem::path model_;
  std::string location_;
  std::shared_ptr<const io::InputFile> held_;
};

/// The data files of one model, each opened once.
class DataFiles {
 public:
  explicit DataFiles(const std::filesystem::path& model) : model_(std::filesystem::absolute(model)) {}

  std::shared_ptr<const DataFile> at(const std::string& location);

 private:
  std::filesystem::path model_;
  std::map<std::string, std::shared_ptr<const DataFile>> files_;
};

}  // namespace troupe::graph::importer
