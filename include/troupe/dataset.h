#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "troupe/tensor.h"

namespace troupe {

/// A model's inputs, and any labels. What lies in files stays there, and is read some rows at a time.
struct Dataset {
  /// Each is an .npz or .safetensors file, or NAME=FILE with an .npy or .pb file.
  std::vector<std::string> files;

  /// These count before the files', and must not change while they are in use.
  Tensors tensors;

  /// The values of scalar inputs, such as "0.5" or "true". Each is read as its input's type.
  std::map<std::string, std::string> scalars;

  /// For planning alone: inputs of which only the shape is known, or the sizes of named dimensions.
  Shapes shapes;
};

/// Reads all of an .npz or .safetensors file.
Tensors load_tensors(const std::filesystem::path& file);

/// Writes an .npz, .safetensors or .npy file, which appears whole or not at all.
void save_tensors(const std::filesystem::path& file, const Tensors& tensors);

}  // namespace troupe
