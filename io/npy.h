#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "io/framing.h"
#include "io/stored_tensor.h"

namespace troupe::io {

/// NumPy itself reads no longer header.
inline constexpr std::size_t npy_header_bytes_max = 10'012;

/// The array in the `size` bytes of `contents`. `start` is their beginning, up to npy_header_bytes_max.
StoredTensor read_npy(std::string_view start, std::size_t size, memory::ByteSource contents,
                      std::string origin);

StoredTensor open_npy(const std::filesystem::path& path);

/// What precedes the elements.
std::string npy_header(const TensorType& type);

Frame frame_npy(std::span<FramedTensor> tensors);

}  // namespace troupe::io
