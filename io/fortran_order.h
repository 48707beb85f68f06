#pragma once

#include "io/stored_tensor.h"

namespace troupe::io {

/// Gives in row-major order what `source` holds with axis 0 varying fastest. A row is scattered all over such
/// a file, so the first read transposes the whole of it into a ScratchFile.
memory::ByteSource from_fortran_order(const TensorType& type, memory::ByteSource source);

}  // namespace troupe::io
