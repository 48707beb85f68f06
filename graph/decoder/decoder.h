#pragma once

#include "graph/decoder/batch_graph.h"

namespace troupe::graph {

struct DecoderOptions {
  std::string output;  ///< By default "logits", or else the first.
  Precision precision = Precision::model;

  /// The longest sequence. Unless it is `required`, a model that takes fewer tokens has its way.
  std::int64_t context = 0;
  bool is_context_required = false;

  std::vector<bool> watched;  ///< By model node, whether to probe it. It may be empty.

  /// A plan may be made without the weights, and then does without comparing two lengths.
  bool has_weights = true;
};

/// What is derived from a language model to generate with it, whether it was exported with a cache or not.
///
/// A causal model is a function of one token and its position, but for attention. That is proved of the graph
/// for the whole context; and a second, short graph must agree, or something depends on the length.
class Decoder {
 public:
  /// Throws Refusal, with the node and the reason, for what it cannot prove.
  Decoder(const Model& model, const DecoderOptions& options);

  std::int64_t context() const { return context_; }
  std::int64_t vocabulary() const { return causal_.vocabulary; }

  /// Its keys and values are state, in so many pages for each attention.
  ProbedGraph graph(BatchShape shape, std::int64_t page_count) const {
    return batch_graph(causal_, shape, context_, page_count, watched_);
  }

 private:
  std::int64_t context_ = 0;
  std::vector<Signature> watched_;
  CausalGraph causal_;
};

}  // namespace troupe::graph
