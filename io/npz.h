#pragma once

#include <filesystem>

#include "io/catalog.h"
#include "io/framing.h"

namespace troupe::io {

/// The first read of an array checks its checksum, and inflates it into a ScratchFile if it is compressed.
Catalog open_npz(const std::filesystem::path& path);

/// An uncompressed ZIP64 archive.
Frame frame_npz(std::span<FramedTensor> tensors);

}  // namespace troupe::io
