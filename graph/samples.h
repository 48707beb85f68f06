#pragma once

#include "graph/model.h"

// What a few of a parameter's values tell of it. Both are false if the values cannot be read.
namespace troupe::graph {

/// Whether it holds sines and cosines of positions, as a fixed encoding or a Fourier basis does.
bool is_table_of_sines(const ModelParameter& parameter);

/// Whether its values are positive and not all the same, unlike those of a gain that is yet to be learned.
bool looks_like_scales(const ModelParameter& parameter);

}  // namespace troupe::graph
