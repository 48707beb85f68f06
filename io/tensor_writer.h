#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

#include "base/immovable.h"
#include "io/stored_tensor.h"
#include "troupe/dataset.h"

namespace troupe::io {

/// Streams tensors into an .npz, .safetensors or .npy file, which appears whole on `commit` or not at all.
/// NumPy has no bfloat16, so its formats get the same values as float32.
class TensorWriter : Immovable {
 public:
  /// Throws Refusal for another extension, an .npy file with other than one tensor, or an unwritable path.
  TensorWriter(const std::filesystem::path& path, const TensorTypes& types);
  ~TensorWriter();

  /// Writes whole elements at a byte offset of a tensor, straight to the file. Any thread may write any part,
  /// in any order, but each part only once.
  void write(std::string_view name, std::size_t offset, std::span<const std::byte> part);

  /// `write` for one tensor. It must not outlive the writer.
  memory::ByteSink sink(std::string_view name);

  /// The CRC-32 of a completely written tensor's bytes in the file.
  std::uint32_t checksum(std::string_view name) const;

  /// Throws Error unless every byte of every tensor has been written.
  void commit();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Writes them all, one at a time.
void write_tensors(const std::filesystem::path& path, StoredTensors tensors);

/// Throws the Refusal that a TensorWriter would, for when the shapes are not known yet.
void check_output_path(const std::filesystem::path& path, std::size_t tensor_count);

}  // namespace troupe::io
