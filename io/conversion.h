#pragma once

#include <string_view>

#include "io/stored_tensor.h"

namespace troupe::io {

/// The same values as another element type, converted as they are read. Floats are rounded to nearest.
/// Throws Refusal at once for floats where integers or booleans are wanted. Reading throws Refusal, naming
/// the value and its place, for an integer that `element` cannot hold exactly or a float beyond its range.
StoredTensor converted(StoredTensor tensor, ElementType element);

/// Reads "3", "-1.5e-3" or "true" as a tensor of rank 0. Throws Refusal unless `element` can hold it.
Tensor parse_scalar(std::string_view text, ElementType element);

}  // namespace troupe::io
