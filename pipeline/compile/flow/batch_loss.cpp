#include "pipeline/compile/flow/batch_loss.h"

#include <numeric>
#include <ranges>

#include "base/elements.h"
#include "base/errors.h"
#include "base/text.h"
#include "graph/inspect.h"
#include "pipeline/compile/flow/splitting.h"

namespace troupe::pipeline {
namespace {

/// What a micro-batch's own graph makes of its terms, such as 0 / 0, is not computed, so it is not watched.
void hide_values_after(std::span<const graph::NodeIndex> terms, const graph::Graph& graph,
                       std::vector<graph::Signature>& signatures) {
  std::vector<bool> is_before(graph.nodes.size());
  std::vector<bool> is_after(graph.nodes.size());
  for (const graph::NodeIndex term : terms) is_before[term] = is_after[term] = true;
  for (std::size_t index = graph.nodes.size(); index-- > 0;) {
    for (const graph::NodeIndex input : graph.nodes[index].inputs)
      is_before[input] = is_before[input] || is_before[index];
  }
  for (std::size_t index = 0; index < graph.nodes.size(); ++index) {
    for (const graph::NodeIndex input : graph.nodes[index].inputs)
      is_after[index] = is_after[index] || is_after[input];
  }
  const auto is_hidden = [&](const graph::Signature::Port& port) {
    return is_after[port.node] && !is_before[port.node];
  };
  for (graph::Signature& signature : signatures) {
    std::erase_if(signature.inputs, is_hidden);
    std::erase_if(signature.outputs, is_hidden);
  }
}

}  // namespace

BatchLoss::BatchLoss(std::shared_ptr<const graph::Model> model, graph::Loss loss, const Examples& examples)
    : model_(std::move(model)), loss_(std::move(loss)), batch_(examples.batch) {
  if (examples.labels() != nullptr) labels_ = examples.labels()->type;
}

BatchLoss::BatchLoss(std::shared_ptr<const graph::Model> model, graph::Loss loss, const Examples& examples,
                     graph::Graph whole, std::int64_t rows, const std::vector<bool>& changed)
    : BatchLoss(std::move(model), std::move(loss), examples) {
  rows_ = rows;
  if (!is_own()) whole = graph::add_position_losses(std::move(whole), loss_, labels_for(rows), last_node());
  study(std::move(whole), changed);
}

std::optional<TensorType> BatchLoss::labels_for(std::int64_t rows) const {
  std::optional<TensorType> labels = labels_;
  if (labels) labels->shape[0] = rows;
  return labels;
}

void BatchLoss::study(graph::Graph whole, const std::vector<bool>& changed) {
  graph::Graph studied = whole;
  if (const auto statistics = drop_batch_statistics(studied, *model_))
    reservation_ = describe(*statistics, *model_);
  graph::RowAnalysis analysis = graph::analyse_rows(studied, batch_.inputs, rows_);
  if (is_own() && is_floating(whole.nodes[whole.outputs.front().node].type.element)) {
    terms_ = graph::find_loss_terms(std::move(whole), analysis, batch_.inputs, rows_, changed);
    studied.outputs.clear();
    analysis.obstacle.reset();
    for (const graph::LossTerms::Term& term : terms_->terms) {
      studied.outputs.push_back({{}, term.values});
      if (!analysis.obstacle) analysis.obstacle = analysis.values[term.values].obstacle;
    }
  }
  if (analysis.obstacle) {
    obstacle_ = describe(*analysis.obstacle, *model_);
    terms_.reset();
    return;
  }
  proof_.emplace(studied, analysis, rows_, batch_.inputs);
  if (terms_ && batch_.fixed_rows) study_fixed_rows(studied);
}

/// Such a model has no graph for a larger batch, so its own must show what the loss of one would be.
void BatchLoss::study_fixed_rows(const graph::Graph& whole) {
  if (!terms_->has_additive_divisors)
    obstacle_ = "its loss is not a plain sum or mean, and so does not extend to more";
  if (rows_ > 1) return;
  // Over one row a mean lowers to nothing, so only the model's nodes can tell it from a sum.
  for (graph::LossTerms::Term& term : terms_->terms) {
    const graph::Origin origin = whole.nodes[term.values].origin;
    term.is_mean |= std::ranges::any_of(model_->nodes | std::views::drop(origin),
                                        [](const auto& node) { return node.operator_type == "ReduceMean"; });
    if (term.has_rows && !term.is_mean)
      obstacle_ = "one row does not show whether its loss is a sum or a mean";
  }
}

graph::Graph BatchLoss::prepare(graph::Graph lowered, const graph::Binding& binding) const {
  const std::int64_t rows = binding.rows;
  const bool is_part = rows_ != 0 && rows != rows_;
  if (is_part && !obstacle_.empty()) throw UnprovedSplit{obstacle_};
  if (terms_) return with_terms(std::move(lowered), binding);
  if (is_own()) {
    graph::Builder builder{std::move(lowered)};
    builder.set_origin(last_node());
    graph::NodeIndex& output = builder.graph().outputs.front().node;
    const graph::Value loss{builder, output};
    if (is_floating(loss.element())) output = mean(widen(loss), all_axes(loss)).index();
    return std::move(builder).finish();
  }
  if (is_part) {
    graph::Graph part = graph::add_position_losses(lowered, loss_, labels_for(rows), last_node());
    drop_batch_statistics(part, *model_);
    if (const auto obstacle = proof_->check_outputs(part, rows))
      throw UnprovedSplit{describe(*obstacle, *model_)};
  }
  return lowered;
}

graph::Graph BatchLoss::with_terms(graph::Graph lowered, const graph::Binding& binding) const {
  graph::Graph part = lowered;
  drop_batch_statistics(part, *model_);
  const auto found = proof_->find_outputs(part, binding.rows);
  if (const auto* obstacle = std::get_if<graph::Obstacle>(&found))
    throw UnprovedSplit{describe(*obstacle, *model_)};
  std::vector<graph::NodeIndex> terms = std::get<0>(found);
  if (binding.signatures != nullptr) hide_values_after(terms, lowered, *binding.signatures);

  graph::Builder builder{std::move(lowered)};
  if (terms_->has_constant) terms.push_back(scalar(builder, ElementType::float32, 1).index());
  const std::string name = std::exchange(builder.graph().outputs, {}).front().name;
  for (const graph::NodeIndex term : terms) builder.graph().outputs.push_back({name, term});
  graph::Graph prepared = std::move(builder).finish();
  return binding.signatures != nullptr ? std::move(prepared) : prune(std::move(prepared));
}

graph::Graph BatchLoss::complete(graph::Graph prepared, std::int64_t rows, bool evaluating) const {
  return graph::add_loss(std::move(prepared), loss_, labels_for(rows), last_node(), evaluating);
}

LossScales BatchLoss::scales(const Examples& examples, std::span<const std::int64_t> rows) const {
  const std::vector<double> weights =
      !is_own()           ? std::vector{graph::mean_scale(loss_, io::view(*examples.labels()))}
      : !terms_           ? std::vector{1.0}
      : batch_.fixed_rows ? pooled_weights(examples, std::ssize(rows))
                          : weights_of(examples, 0);
  const auto total = static_cast<double>(std::reduce(rows.begin(), rows.end()));
  LossScales scales;
  for (const std::int64_t count : rows) {
    if (scales.contains(count)) continue;
    Tensors& inputs = scales[count];
    for (std::size_t term = 0; term < weights.size(); ++term) {
      // What every micro-batch has whole is shared out by rows.
      const bool has_rows =
          !is_own() || (terms_ && term < terms_->terms.size() && terms_->terms[term].has_rows);
      const double share = has_rows ? 1 : static_cast<double>(count) / total;
      inputs.emplace(graph::loss_scale_name(term), Tensor::of<double>({}, {weights[term] * share}));
    }
  }
  return scales;
}

std::vector<double> BatchLoss::weights_of(const Examples& examples, std::int64_t first_row) const {
  return graph::evaluate_weights(terms_->weights, [&](const graph::Node& source) {
    if (const auto* parameter = source.as<graph::Parameter>())
      return io::load({source.type, model_->parameters[parameter->index].read});
    const std::string& name = source.as<graph::Input>()->name;
    const io::StoredTensor& tensor = examples.tensors.at(name);
    return batch_.has(name) ? io::load_rows(tensor, first_row, rows_) : io::load(tensor);
  });
}

/// A model that fixes its rows has no graph for more, so the divisors of its means are added up.
std::vector<double> BatchLoss::pooled_weights(const Examples& examples, std::int64_t count) const {
  std::vector<double> pooled(terms_->weights.outputs.size());
  const auto is_mean = [&](std::size_t term) {
    return term < terms_->terms.size() && terms_->terms[term].is_mean;
  };
  for (std::int64_t part = 0; part < count; ++part) {
    const std::vector<double> weights = weights_of(examples, part * rows_);
    for (std::size_t term = 0; term < pooled.size(); ++term) {
      const double weight = weights[term];
      pooled[term] += weight == 0 ? 0 : is_mean(term) ? 1 / weight : weight / static_cast<double>(count);
    }
  }
  for (std::size_t term = 0; term < pooled.size(); ++term) {
    if (is_mean(term) && pooled[term] != 0) pooled[term] = 1 / pooled[term];
  }
  return pooled;
}

}  // namespace troupe::pipeline
