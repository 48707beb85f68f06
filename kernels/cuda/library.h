#pragma once

#include <memory>

#include "kernels/kernel.h"

// What kernel.h's functions call for a GPU. A build without the toolkit has these too.
namespace troupe::kernels::cuda {

std::unique_ptr<Library> open_library(memory::Backend& backend, memory::Stream& stream);

/// Needs no GPU, so that a plan can be made for another machine.
Bytes workspace_bytes(const Call& call);

}  // namespace troupe::kernels::cuda
