#pragma once

#include <filesystem>

#include "io/catalog.h"
#include "io/framing.h"

namespace troupe::io {

Catalog open_safetensors(const std::filesystem::path& path);

Frame frame_safetensors(std::span<FramedTensor> tensors);

}  // namespace troupe::io
