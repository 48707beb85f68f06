#include "pipeline/compile/flow/batch_split.h"

#include "base/errors.h"
#include "base/lists.h"
#include "base/log.h"
#include "base/text.h"
#include "graph/fuse.h"
#include "graph/precision.h"
#include "pipeline/compile/flow/caches.h"
#include "pipeline/compile/flow/precision.h"
#include "pipeline/compile/flow/splitting.h"

namespace troupe::pipeline {

void note_assumptions(const graph::Model& model, const io::StoredTensors& inputs) {
  note_supplied_caches(inputs);
  if (std::ranges::count(model.nodes, "DynamicQuantizeLinear", &graph::ModelNode::operator_type) == 0) return;
  log::info(
      "the model quantises its activations as it runs, and their scale is per micro-batch, so a row's result "
      "depends a little on the rows that share one");
}

std::int64_t BatchSplit::count() const {
  std::int64_t total = 0;
  for (const Series& one : series) total += one.count;
  return total;
}

std::int64_t BatchSplit::first_row(std::int64_t micro_batch) const {
  const std::int64_t larger = std::min(micro_batch, series.front().count);
  return larger * series.front().rows + (micro_batch - larger) * series.back().rows;
}

BatchSplitter::BatchSplitter(const graph::Model& model, const io::StoredTensors& inputs,
                             const PipelineOptions& options, graph::ComputedSizes computed_sizes)
    : model_(model),
      inputs_(inputs),
      wanted_(options.outputs),
      precision_(options.precision),
      seed_(options.seed),
      computed_sizes_(computed_sizes),
      instrumentation_(model, options.observation),
      batch_(find_batch(model, inputs, options.whole)) {
  study();
}

void BatchSplitter::study() {
  const std::int64_t rows = batch_.fixed_rows.value_or(batch_.rows);
  graph::Graph lowered = model_.lower(bind(rows));
  studied_ = graph::fuse(lowered);
  if (!studied_.computed_size)
    std::erase_if(batch_.inputs,
                  [&](const std::string& name) { return studied_.bound_inputs.contains(name); });
  if (batch_.inputs.empty()) batch_ = {};
  outputs_ = transformed(studied_.outputs, [&](const graph::Output& output) {
    return BatchSplit::Output{output.name, studied_.nodes[output.node].type};
  });
  if (batch_.fixed_rows ? rows == batch_.rows : batch_.rows <= 1) return;
  if (studied_.computed_size) {
    obstacle_ =
        describe({*studied_.computed_size, "has a size or a branch that depends on the data"}, model_);
  } else {
    study_rows(std::move(lowered), rows);
  }
  if (obstacle_.empty() || !batch_.fixed_rows) return;
  refuse("the model takes exactly {} at a time and the data has {}, which cannot be divided because {}",
         counted(rows, "row"), batch_.rows, obstacle_);
}

std::optional<BatchSplitter> BatchSplitter::with_all_rounds() const {
  if (!studied_.computed_size || computed_sizes_ != graph::ComputedSizes::deferred) return std::nullopt;
  BatchSplitter whole = *this;
  whole.computed_sizes_ = graph::ComputedSizes::assumed;
  whole.study();
  return whole;
}

bool BatchSplitter::has_independent_rows() const try {
  // Random numbers go by a row's place, and the user's stages may count on each request as it came.
  const auto is_particular = [](const graph::Node& node) {
    const auto* input = node.as<graph::Input>();
    return node.as<graph::Opaque>() || (input && input->name == graph::random_key_input);
  };
  if (batch_.inputs.empty() || batch_.fixed_rows || batch_.rows == 0 || studied_.computed_size ||
      !obstacle().empty() || std::ranges::any_of(studied_.nodes, is_particular)) {
    return false;
  }
  if (batch_.rows > 1) lower_part(bind(1));
  return true;
} catch (const UnprovedSplit&) {
  return false;
}

graph::Binding BatchSplitter::bind(std::int64_t rows) const {
  graph::Binding binding = bind_rows(inputs_, batch_, rows);
  binding.outputs = wanted_;
  binding.computed_sizes = computed_sizes_;
  const Tensor key = random_key(seed_, 0, 0);
  binding.shapes.emplace(graph::random_key_input, key.shape());
  binding.value_of = [key, of_input = std::move(binding.value_of)](const std::string& name) {
    return name == graph::random_key_input ? key : of_input(name);
  };
  return binding;
}

void BatchSplitter::study_rows(graph::Graph lowered, std::int64_t rows) {
  if (const auto statistics = drop_batch_statistics(lowered, model_))
    reservation_ = describe(*statistics, model_);
  const graph::RowAnalysis analysis = graph::analyse_rows(lowered, batch_.inputs, rows);
  if (analysis.obstacle) obstacle_ = describe(*analysis.obstacle, model_);
  for (std::size_t index = 0; index < outputs_.size() && obstacle_.empty(); ++index) {
    BatchSplit::Output& output = outputs_[index];
    using Kind = graph::OutputRows::Kind;
    graph::OutputRows found = analysis.outputs[index];
    // A model for one row has none to mix it with, and does not show where it is.
    if (rows == 1)
      found = {!output.type.shape.empty() && output.type.shape[0] == 1 ? Kind::along_axis : Kind::tangled};
    if (found.kind == Kind::tangled)
      obstacle_ = fmt::format("the output {} has no axis of rows", quote(output.name));
    if (found.kind != Kind::along_axis) continue;
    output.axis = found.axis;
    output.type.shape[found.axis] = output.type.shape[found.axis] / rows * batch_.rows;
  }
  if (obstacle_.empty() && !batch_.fixed_rows) proof_.emplace(lowered, analysis, rows, batch_.inputs);
}

std::vector<std::int64_t> BatchSplitter::choices() const {
  if (batch_.fixed_rows) return {divide_up(batch_.rows, *batch_.fixed_rows)};
  std::vector<std::int64_t> counts{1};
  while (obstacle().empty() && counts.back() < batch_.rows) {
    counts.push_back(std::min(2 * counts.back(), batch_.rows));
  }
  return counts;
}

std::pair<BatchSplit, std::vector<Dataflow>> BatchSplitter::divide(std::int64_t count) const {
  BatchSplit batch_split{batch_, {}, outputs_, studied_.is_partial};
  std::vector<Dataflow> flows;
  if (batch_.fixed_rows || count == 1 || batch_.rows <= 1) {
    const std::int64_t forced = batch_.fixed_rows ? choices().front() : 1;
    if (batch_.fixed_rows && count != forced) {
      log::warning("the model takes exactly {} at a time, so there will be {}",
                   counted(*batch_.fixed_rows, "row"), counted(forced, "micro-batch", "micro-batches"));
    }
    batch_split.series = {{forced, batch_.fixed_rows.value_or(batch_.rows)}};
    flows.push_back(instrumentation_.is_asked_for()
                        ? dataflow_for(batch_split.series.front().rows)
                        : with_precision(make_dataflow(complete(studied_)), precision_));
    return {std::move(batch_split), std::move(flows)};
  }
  if (!obstacle_.empty()) throw UnprovedSplit{obstacle_};
  count = std::min(count, batch_.rows);
  if (const std::int64_t larger = batch_.rows % count)
    batch_split.series.push_back({larger, batch_.rows / count + 1});
  batch_split.series.push_back({count - batch_.rows % count, batch_.rows / count});
  for (const BatchSplit::Series& series : batch_split.series) flows.push_back(dataflow_for(series.rows));
  return {std::move(batch_split), std::move(flows)};
}

graph::Graph BatchSplitter::complete(graph::Graph fused) const {
  return graph::complete_for_inference(std::move(fused), precision_);
}

graph::Graph BatchSplitter::lower_part(const graph::Binding& binding) const {
  const std::int64_t rows = binding.rows;
  if (rows == batch_.fixed_rows.value_or(batch_.rows)) return model_.lower(binding);
  graph::Graph lowered = lower_micro_batch(model_, binding);
  graph::Graph part = lowered;
  drop_batch_statistics(part, model_);
  if (const auto obstacle = proof_->check_outputs(part, rows))
    throw UnprovedSplit{describe(*obstacle, model_)};
  for (std::size_t index = 0; index < outputs_.size(); ++index) {
    auto [name, expected, axis] = outputs_[index];
    if (axis) expected.shape[*axis] = expected.shape[*axis] / batch_.rows * rows;
    const graph::Node& output = lowered.nodes[lowered.outputs[index].node];
    if (output.type != expected && (expected.bytes() != Bytes{} || output.type.bytes() != Bytes{})) {
      throw UnprovedSplit{fmt::format(
          "with {} the output {} of node {} would be {}, not {}", counted(rows, "row"), quote(name),
          quote(model_.nodes[output.origin].name), to_string(output.type), to_string(expected))};
    }
  }
  return lowered;
}

Dataflow BatchSplitter::dataflow_for(std::int64_t rows) const {
  return with_precision(instrumentation_.flow(std::bind_front(&BatchSplitter::lower_part, this), bind(rows),
                                              std::bind_front(&BatchSplitter::complete, this)),
                        precision_);
}

}  // namespace troupe::pipeline
