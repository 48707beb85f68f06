#include "graph/decoder/decoder.h"

#include "base/errors.h"
#include "base/log.h"
#include "graph/decoder/causal_masks.h"
#include "graph/inspect.h"
#include "graph/value_numbers.h"

namespace troupe::graph {
namespace {

/// Two lengths are compared on this many tokens, and the longer is at least one more.
constexpr std::int64_t short_length = 3;

/// The most tokens up to `wanted` that the model takes, and if that is fewer, why it takes no more.
std::pair<std::int64_t, std::string> longest_prompt(const PromptLowering& lowering, std::int64_t wanted) {
  if (const std::optional<std::int64_t> fixed = lowering.fixed_length())
    return {*fixed, "it was exported for that length alone"};
  std::string obstacle;
  const auto takes = [&](std::int64_t length) {
    try {
      lowering.lower(length);
    } catch (const Refusal& refusal) {
      obstacle = refusal.what();
      return false;
    }
    return true;
  };
  if (takes(wanted)) return {wanted, {}};
  std::int64_t taken = short_length + 1;
  lowering.lower(taken);  // A model that takes no length says why.
  for (std::int64_t refused = wanted; refused - taken > 1;) {
    const std::int64_t middle = (taken + refused) / 2;
    (takes(middle) ? taken : refused) = middle;
  }
  return {taken, "with more, " + obstacle};
}

/// The graph for the first few positions, with all that depends on them alone computed. Two such graphs are
/// then the same formula even where a table was sliced for one length, and folded or taken whole for the
/// other.
Graph with_positions_computed(const Model& model, const CausalGraph& causal) {
  Graph graph = batch_graph(causal, {short_length, short_length}, short_length, 1).graph;
  const auto count = static_cast<NodeIndex>(graph.nodes.size());
  Builder builder{graph, [weights = weights_of(model)](const Node& source) {
                    if (!source.as<Input>()) return weights(source);
                    Builder counter;
                    return counter.evaluate(iota(counter, short_length));
                  }};
  std::vector<bool> has_tokens;
  std::vector<bool> has_positions;
  for (NodeIndex index = 0; index < count; ++index) {
    Node& node = graph.nodes[index];
    const auto* input = node.as<Input>();
    const bool is_positions = input && input->name == batch::positions;
    has_tokens.push_back((input && !is_positions) || reads_any(node, has_tokens));
    has_positions.push_back(is_positions || reads_any(node, has_positions));
    for (const NodeIndex source : node.inputs) {
      if (!has_tokens[index] || has_tokens[source] || !has_positions[source]) continue;
      graph.nodes[source] = {Literal{builder.evaluate({builder, source})}, {}, graph.nodes[source].type};
    }
    // A window that a prompt does not fill cannot be told from none.
    auto* paged = std::get_if<kernels::PagedAttention>(std::get_if<kernels::Primitive>(&node.operation));
    if (paged != nullptr && paged->window >= short_length) paged->window = 0;
  }
  return prune(std::move(graph));
}

void require_agreement(const Model& model, const CausalGraph& whole, const CausalGraph& brief) {
  ValueNumbers numbers;
  numbers.add(with_positions_computed(model, brief));
  const Graph graph = with_positions_computed(model, whole);
  const std::vector<ValueNumbers::Number> found = numbers.find(graph);
  if (found[graph.outputs.front().node] != ValueNumbers::unknown) return;
  std::vector<bool> has_tokens;
  for (const Node& node : graph.nodes) {
    has_tokens.push_back(node.as<Input>() || reads_any(node, has_tokens));
    if (!has_tokens.back() || node.is_view() || found[has_tokens.size() - 1] != ValueNumbers::unknown)
      continue;
    refuse_to_generate(model, node.origin,
                       fmt::format("treats a token otherwise among {} than among {}; if that starts only at "
                                   "some length, give a shorter --max-context",
                                   whole.length, brief.length));
  }
}

}  // namespace

Decoder::Decoder(const Model& model, const DecoderOptions& options) {
  const PromptLowering lowering{model, options.output};
  auto [length, obstacle] = longest_prompt(lowering, std::max(options.context, short_length + 1));
  if (length < 2)
    refuse("the model cannot generate, because it takes one token at a time; export it with a free length");
  if (length < options.context && options.is_context_required)
    refuse("the context cannot be {}, because the model takes at most {} tokens: {}", options.context, length,
           obstacle);

  const bool is_watched = std::ranges::count(options.watched, true) > 0;
  const auto prove = [&](std::int64_t tokens, std::vector<Signature>* signatures) {
    if (signatures != nullptr) signatures->clear();
    return prove_causal(model, lowering.lower(tokens, signatures), tokens, options.precision);
  };
  // The short graph is quick to judge, and any mask of it can be computed, so it finds the real obstacles.
  const std::optional<CausalGraph> brief =
      lowering.fixed_length() ? std::nullopt : std::optional{prove(short_length, nullptr)};
  try {
    causal_ = prove(length, is_watched ? &watched_ : nullptr);
  } catch (const ContextTooLong& refusal) {
    if (options.is_context_required || lowering.fixed_length()) throw;
    log::info("{}, so that is the context", refusal.what());
    causal_ = prove(MaskProver::computed_length_max, is_watched ? &watched_ : nullptr);
  }
  std::erase_if(watched_, [&](const Signature& signature) { return !options.watched[signature.origin]; });
  context_ = std::min(causal_.length, options.context);
  if (brief && options.has_weights) require_agreement(model, causal_, *brief);
}

}  // namespace troupe::graph
