#pragma once

#include <optional>
#include <string>
#include <utility>

#include "io/stored_tensor.h"

// Compares stored tensors without holding them in memory. None of them may be empty.
namespace troupe::graph::importer {

enum class Equality : std::uint8_t { none, straight, transposed };

/// Only matrices can be equal when transposed.
Equality compare(const io::StoredTensor& one, const io::StoredTensor& other);

/// Whether all elements are the same, as those of a fresh bias or norm are. False if it cannot be read.
bool is_uniform(const io::StoredTensor& tensor);

using Fingerprint = std::pair<TensorType, std::string>;

/// The same for tensors that `compare` finds equal. Nothing if the contents cannot be read.
std::optional<Fingerprint> fingerprint_of(const io::StoredTensor& tensor);

/// Whether a tensor that is not uniform has the same first two slices along some axis. It is read whole.
bool repeats_itself(const io::StoredTensor& tensor);

}  // namespace troupe::graph::importer
