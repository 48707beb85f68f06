#pragma once

#include <string>

#include "kernels/check/cases.h"

namespace troupe::kernels::check {

/// Runs a case on the stream with the library's kernel. Returns what went wrong, or nothing.
std::string examine(const Case& given, memory::Backend& backend, memory::Stream& stream, Library& library);

}  // namespace troupe::kernels::check
