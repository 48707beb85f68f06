#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

#include "pipeline/train/checkpoint.h"
#include "troupe/error.h"

namespace troupe::pipeline {

struct Manifest {
  struct Entry {
    std::string type;  ///< "float32[8, 128]"
    std::uint32_t checksum = 0;
  };

  JobState state;
  std::map<std::string, Entry> tensors;
};

/// A checkpoint that is not damaged but too new, so going back to an older one would throw work away.
class NewerFormat : public Refusal {
 public:
  using Refusal::Refusal;
};

void write_manifest(const std::filesystem::path& path, const Manifest& manifest);

/// Throws io::Unreadable, NewerFormat, or another Refusal if the manifest is damaged.
Manifest read_manifest(const std::filesystem::path& path);

}  // namespace troupe::pipeline
