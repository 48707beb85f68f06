#pragma once

#include "graph/model.h"
#include "io/stored_tensor.h"

// Published decoders take the keys and values of earlier tokens as inputs named past_key_values.*, and a
// merged one also takes use_cache_branch to say whether there are any. A prompt needs neither.
namespace troupe::pipeline {

/// Adds empty caches if `inputs` has none, and use_cache_branch if it lacks that.
void supply_caches(const graph::Model& model, io::StoredTensors& inputs);

/// Tells the user what supply_caches has added to `inputs`.
void note_supplied_caches(const io::StoredTensors& inputs);

}  // namespace troupe::pipeline
