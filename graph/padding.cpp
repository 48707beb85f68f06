#include "graph/padding.h"

#include <algorithm>

#include "base/errors.h"
#include "base/text.h"
#include "graph/operations.h"
#include "graph/pattern.h"

namespace troupe::graph {
namespace {

/// The defaults of `pad_token_id` in the transformers library.
std::vector<PaddingRow> family_conventions() {
  std::vector<PaddingRow> conventions;
  const auto add = [&](std::string_view family, std::string_view table, std::int64_t row) {
    for (const std::string_view prefix : {"", "*."}) {
      conventions.push_back(
          {fmt::format("{}{}.embeddings.{}_embeddings.weight", prefix, family, table), row});
    }
  };
  for (const auto* family : {"bert", "distilbert", "albert", "electra", "mobilebert", "deberta"})
    add(family, "word", 0);
  for (const auto* family : {"roberta", "mpnet"}) {
    add(family, "word", 1);
    add(family, "position", 1);
  }
  return conventions;
}

/// Returns whether any matrix matched.
bool apply_choice(const Model& model, const PaddingRow& choice, PaddingRows& rows) {
  const auto matches = [&](const std::string& name) { return pattern_matches(choice.pattern, name); };
  bool matched = false;
  for (ParameterIndex index = 0; index < std::ssize(model.parameters); ++index) {
    const ModelParameter& parameter = model.parameters[index];
    if (parameter.type.shape.size() != 2) continue;
    // A tied table may bear the name of the output projection.
    const auto holds = [&](const std::string& path) { return matches(path + ".weight"); };
    if (!matches(parameter.name) && std::ranges::none_of(parameter.tied_copies, matches) &&
        std::ranges::none_of(parameter.module_paths, holds)) {
      continue;
    }
    matched = true;
    rows.erase(index);
    if (choice.row) rows[index] = *choice.row;
  }
  return matched;
}

/// A gradient without `row`'s lookups, if it is a view of what lookups scatter.
Value without_lookups_of(std::int64_t row, Value gradient) {
  const Node& node = gradient.node();
  Builder& builder = gradient.builder();
  if (node.is_view())
    return builder.add(node.operation, {without_lookups_of(row, gradient.input(0))}, node.type);
  if (!node.as<kernels::Scatter>()) return gradient;
  const Value indices = gradient.input(1);
  const Value updates = select(equal(indices, row), scalar_like(gradient, 0), gradient.input(2));
  return builder.add(node.operation, {gradient.input(0), indices, updates}, node.type);
}

}  // namespace

PaddingRows find_padding_rows(const Model& model, const std::vector<PaddingRow>& choices) {
  PaddingRows rows;
  for (const PaddingRow& convention : family_conventions()) apply_choice(model, convention, rows);
  for (ParameterIndex index = 0; index < std::ssize(model.parameters); ++index) {
    const std::optional<std::int64_t> stated = model.parameters[index].provenance.padding_row;
    if (stated) rows.erase(index);
    if (stated >= 0) rows[index] = *stated;
  }
  for (const PaddingRow& choice : choices) {
    if (!apply_choice(model, choice, rows)) refuse("no embedding table matches {}", quote(choice.pattern));
  }
  return rows;
}

Graph spare_padding_rows(Graph graph, const PaddingRows& rows) {
  if (rows.empty()) return graph;
  Builder builder{std::move(graph)};
  for (Assignment& gradient : builder.graph().gradients) {
    if (!rows.contains(gradient.parameter)) continue;
    builder.set_origin(gradient.origin, true);
    gradient.node = without_lookups_of(rows.at(gradient.parameter), {builder, gradient.node}).index();
  }
  return prune(std::move(builder).finish());
}

}  // namespace troupe::graph
