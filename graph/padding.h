#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "graph/model.h"
#include "troupe/training_options.h"

// PyTorch gives an embedding's `padding_idx` row no gradient from its lookups. Not every export records it.
namespace troupe::graph {

using PaddingRows = std::map<ParameterIndex, std::int64_t>;

/// The rows that the file states, or else those that Hugging Face's BERT and RoBERTa families pad with, known
/// by their weights' names, as amended by `choices`. Throws Refusal for a choice that matches no matrix.
PaddingRows find_padding_rows(const Model& model, const std::vector<PaddingRow>& choices);

/// Drops what lookups of those rows add to a differentiated graph's gradients. A tied head still trains them.
Graph spare_padding_rows(Graph graph, const PaddingRows& rows);

}  // namespace troupe::graph
