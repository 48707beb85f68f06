#pragma once

#include "graph/split_proof.h"
#include "pipeline/compile/flow/batch.h"
#include "pipeline/compile/flow/instrumentation.h"
#include "troupe/pipeline_options.h"

namespace troupe::pipeline {

/// How a request's rows go into micro-batches, and how their outputs come back together.
struct BatchSplit {
  struct Output {
    std::string name;
    TensorType type;                   ///< Of the whole request.
    std::optional<std::int64_t> axis;  ///< Along which micro-batches join. If absent, the first gives it all.
  };

  /// Neighbouring micro-batches of one size.
  struct Series {
    std::int64_t count = 1;
    std::int64_t rows = 1;  ///< The last of a model with a fixed batch size may be padded up to this.
  };

  Batch batch;
  std::vector<Series> series;  ///< The largest first.
  std::vector<Output> outputs;
  bool is_partial = false;  ///< The outputs are only further inputs, for the request's next round.

  std::int64_t count() const;
  std::size_t series_of(std::int64_t micro_batch) const { return micro_batch < series.front().count ? 0 : 1; }
  std::int64_t first_row(std::int64_t micro_batch) const;
};

/// Tells the user what is assumed for a model and its first inputs, which have been suited to it.
void note_assumptions(const graph::Model& model, const io::StoredTensors& inputs);

/// Finds the ways in which one request can be divided. The model and the inputs outlive it.
class BatchSplitter {
 public:
  BatchSplitter(const graph::Model& model, const io::StoredTensors& inputs, const PipelineOptions& options,
                graph::ComputedSizes computed_sizes = graph::ComputedSizes::on_host);

  /// The numbers of micro-batches worth trying unasked, in ascending order.
  std::vector<std::int64_t> choices() const;

  /// Why the only choice is one, if that is not for want of rows.
  const std::string& obstacle() const { return obstacle_.empty() ? reservation_ : obstacle_; }

  /// With a dataflow for each series. Throws UnprovedSplit unless dividing is known to change no output.
  std::pair<BatchSplit, std::vector<Dataflow>> divide(std::int64_t count) const;

  /// Whether each row gets the same result alone as among any others.
  bool has_independent_rows() const;

  /// If the request takes several rounds, all of them as one graph, with sizes assumed for those to come.
  std::optional<BatchSplitter> with_all_rounds() const;

 private:
  void study();
  graph::Binding bind(std::int64_t rows) const;
  void study_rows(graph::Graph lowered, std::int64_t rows);
  graph::Graph complete(graph::Graph fused) const;
  graph::Graph lower_part(const graph::Binding& binding) const;
  Dataflow dataflow_for(std::int64_t rows) const;

  const graph::Model& model_;
  const io::StoredTensors& inputs_;
  std::vector<std::string> wanted_;
  Precision precision_;
  std::uint64_t seed_;
  graph::ComputedSizes computed_sizes_;
  Instrumentation instrumentation_;
  Batch batch_;
  graph::Graph studied_;  ///< For all rows, or as many as the model fixes.
  std::vector<BatchSplit::Output> outputs_;
  std::optional<graph::SplitProof> proof_;
  std::string obstacle_;     ///< Why the rows cannot be divided, if they cannot.
  std::string reservation_;  ///< Why they are divided only if the user asks.
};

}  // namespace troupe::pipeline
