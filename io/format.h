#pragma once

#include <filesystem>
#include <string>

#include "base/text.h"

namespace troupe::io {

enum class Format { npy, npz, safetensors, tensor_proto, unknown };

/// Goes by the extension, in any letter case.
inline Format format_of(const std::filesystem::path& path) {
  const std::string extension = lower_case(path.extension().string());
  if (extension == ".npy") return Format::npy;
  if (extension == ".npz") return Format::npz;
  if (extension == ".safetensors") return Format::safetensors;
  return extension == ".pb" ? Format::tensor_proto : Format::unknown;
}

}  // namespace troupe::io
