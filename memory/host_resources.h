#pragma once

#include <filesystem>

#include "troupe/bytes.h"

namespace troupe::memory {

struct MemorySupply {
  Bytes total;
  Bytes available;
};

/// The host's memory, within the limits of this process's control groups. `root` holds proc/ and sys/.
MemorySupply host_memory(const std::filesystem::path& root = "/");

/// How many cores the calling thread may run on.
int usable_cores();

}  // namespace troupe::memory
