#include "graph/decoder/causal_graph.h"

#include "base/errors.h"
#include "base/text.h"
#include "graph/decoder/causal_masks.h"
#include "graph/fuse.h"
#include "graph/inspect.h"
#include "graph/precision.h"
#include "graph/rewrite.h"

namespace troupe::graph {
namespace {

const std::string& only_input_of(const Graph& graph) {
  const auto input =
      std::ranges::find_if(graph.nodes, [](const Node& node) { return node.as<Input>() != nullptr; });
  if (input == graph.nodes.end())
    refuse("the model cannot generate, because its output does not depend on the tokens");
  return input->as<Input>()->name;
}

/// The Slice, if there is one, with which a model keeps its last token alone.
std::optional<NodeIndex> find_last_token(const Graph& graph, const RowAnalysis& analysis,
                                         std::int64_t length) {
  for (NodeIndex index = 0; index < std::ssize(graph.nodes); ++index) {
    if (!analysis.values[index].obstacle) continue;
    const Node& node = graph.nodes[index];
    const auto* view = node.as<Slice>();
    if (!view) break;
    Shape shape = graph.nodes[node.inputs[0]].type.shape;
    const auto digit = RowDigit::at_stride(shape, analysis.values[node.inputs[0]].stride, length);
    const bool is_last = digit && view->start[digit->axis] == length - 1 &&
                         element_count(shape) == length * element_count(node.type.shape) &&
                         shape[digit->axis] == length &&
                         element_count(std::span{shape}.first(digit->axis)) == 1;
    return is_last ? std::optional{index} : std::nullopt;
  }
  return std::nullopt;
}

/// Does for every token what the graph does for the last, with the tokens stacked along axis 0. Each is the
/// last of a shorter prompt, and the analysis has yet to prove that what follows keeps them apart.
Graph for_every_token(const Graph& graph, NodeIndex last_token, std::int64_t length) {
  Builder builder{graph};
  std::map<NodeIndex, Value> stacked;
  const auto taller = [&](Value x) {
    return x.rank() == 0 ? Shape{length} : with_size(x.shape(), 0, x.size(0) * length);
  };
  for (NodeIndex index = last_token; index < std::ssize(graph.nodes); ++index) {
    const Value y{builder, index};
    builder.set_origin(y.node().origin);
    const auto is_stacked = [&](NodeIndex input) { return stacked.contains(input); };
    if (index == last_token) stacked.emplace(index, reshape(y.input(0), taller(y)));
    if (std::ranges::none_of(y.node().inputs, is_stacked)) continue;
    if (y.node().as<Reshape>()) {
      stacked.emplace(index, reshape(stacked.at(y.node().inputs[0]), taller(y)));
      continue;
    }
    if (y.rank() == 0 || y.size(0) != 1) return graph;
    std::vector<Value> inputs = inputs_of(y);
    const std::vector<std::optional<RowDigit>> digits = carry_back(y, {});
    for (auto digit = digits.begin(); Value & x : inputs) {
      const bool is_carried = *digit++ == RowDigit{} && x.size(0) == 1;
      if (is_stacked(x.index()) && !is_carried) return graph;
      if (is_carried) x = is_stacked(x.index()) ? stacked.at(x.index()) : broadcast_to(x, taller(x));
    }
    stacked.emplace(index, builder.add(y.node().operation, inputs, {y.element(), taller(y)}));
  }
  NodeIndex& output = builder.graph().outputs.front().node;
  output = stacked.at(output).index();
  return prune(std::move(builder).finish());
}

void prove_masks(const Model& model, CausalGraph& causal) {
  Builder builder{causal.graph, weights_of(model)};
  MaskProver prover{builder, causal.first_equivalents, causal.length};
  for (NodeIndex index = 0; index < std::ssize(causal.graph.nodes); ++index) {
    const Value y{builder, index};
    if (!y.node().as<kernels::Attention>() ||
        !is_self_attention(y, causal.tokens.values[y.node().inputs[1]], causal.length))
      continue;
    const Origin origin = y.node().origin;
    if (y.element() == ElementType::float64) refuse_to_generate(model, origin, "attends in float64");
    const auto verdict = prover.window_of(
        y, *RowDigit::at_stride(y.shape(), causal.tokens.values[index].stride, causal.length));
    if (const auto* window = std::get_if<std::int64_t>(&verdict)) {
      causal.windows[index] = *window;
    } else if (std::get<MaskProver::Failure>(verdict) == MaskProver::Failure::too_long) {
      throw ContextTooLong{fmt::format("the mask of node {} can be proved causal for at most {} tokens",
                                       quote(model.nodes[origin].name), MaskProver::computed_length_max)};
    } else {
      refuse_to_generate(model, origin,
                         std::get<MaskProver::Failure>(verdict) == MaskProver::Failure::looks_ahead
                             ? "lets a token attend to later ones"
                             : "has a mask that is neither causal nor a sliding window, or that adds a bias");
    }
  }
}

/// The output has to score the same tokens as the input takes, or it is no row of logits.
std::int64_t vocabulary_of(const Model& model, const CausalGraph& causal) {
  Builder builder{causal.graph};
  const Output& output = causal.graph.outputs.front();
  const Value logits{builder, output.node};
  const std::int64_t width = logits.count() / causal.length;
  if (!is_floating(logits.element()) || logits.element() == ElementType::float64 ||
      causal.tokens.values[output.node].stride != width)
    refuse("the model cannot generate, because its output {} is not a row of logits for each token",
           quote(output.name));
  for (NodeIndex index = 0; index < builder.node_count(); ++index) {
    const Value y{builder, index};
    const auto* gather = y.node().as<kernels::Gather>();
    if (!gather || !rearranged_by(y.input(1)).node().as<Input>() || y.input(0).size(gather->axis) == width)
      continue;
    refuse_to_generate(
        model, y.node().origin,
        fmt::format(
            "embeds {} tokens, but the output {} has {} numbers for each position, so they are not logits",
            y.input(0).size(gather->axis), quote(output.name), width));
  }
  return width;
}

}  // namespace

CausalGraph prove_causal(const Model& model, Graph lowered, std::int64_t length, Precision precision) {
  CausalGraph causal{complete_for_inference(fuse(std::move(lowered), Masks::proved_later), precision),
                     length};
  const auto routine =
      std::ranges::find_if(causal.graph.nodes, [](const Node& node) { return node.as<Opaque>() != nullptr; });
  if (routine != causal.graph.nodes.end())
    refuse_to_generate(model, routine->origin, "is a custom stage, which cannot be proved causal");
  const std::string input = only_input_of(causal.graph);
  causal.tokens = analyse_tokens(causal.graph, input, length);
  if (const std::optional<NodeIndex> last = find_last_token(causal.graph, causal.tokens, length)) {
    causal.graph = for_every_token(causal.graph, *last, length);
    causal.tokens = analyse_tokens(causal.graph, input, length);
  }
  if (const std::optional<Obstacle>& obstacle = causal.tokens.obstacle)
    refuse_to_generate(model, obstacle->origin, obstacle->reason);
  causal.first_equivalents = first_equivalents(causal.graph);
  prove_masks(model, causal);
  causal.vocabulary = vocabulary_of(model, causal);
  return causal;
}

}  // namespace troupe::graph
