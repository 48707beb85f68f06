#include "graph/differentiate.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/elements.h"
#include "base/errors.h"
#include "graph/attention.h"
#include "graph/derivatives.h"
#include "graph/gradient_sum.h"
#include "graph/inspect.h"
#include "graph/logits.h"
#include "graph/opaque.h"
#include "graph/simplify.h"

namespace troupe::graph {
namespace {

/// Visits the forward nodes from the last origin to the first, so that a node comes after all its readers.
class BackwardPass {
 public:
  BackwardPass(Graph graph, const std::vector<bool>& trainable) : builder_(std::move(graph)) {
    for (NodeIndex index = 0; index < builder_.node_count(); ++index) {
      const Node& node = builder_.node(index);
      const auto* parameter = node.as<Parameter>();
      const bool varies = parameter ? trainable.at(parameter->index) : reads_any(node, varies_);
      varies_.push_back(varies && (is_floating(node.type.element) || node.as<Opaque>()));
      reader_counts_.push_back(0);
      for (const NodeIndex input : node.inputs) ++reader_counts_[input];
      views_parameter_.push_back(parameter || (node.is_view() && views_parameter_[node.inputs[0]]));
    }
  }

  Graph run() && {
    const Value loss{builder_, builder_.graph().outputs.front().node};
    builder_.set_origin(loss.node().origin, true);
    if (varies_[loss.index()]) sum_for(loss).add(full(builder_, loss.type(), 1));
    while (!pending_.empty()) {
      auto next = pending_.extract(std::prev(pending_.end()));
      const Value dy = std::move(next.mapped()).finish();
      builder_.set_origin(next.key().first, true);
      propagate({builder_, next.key().second}, dy);
      if (!builder_.graph().lineages.empty()) gradients_[next.key().second] = dy.index();
    }
    extend_lineages();
    std::ranges::sort(builder_.graph().gradients, {},
                      [](const Assignment& entry) { return std::pair{entry.parameter, entry.origin}; });
    return std::move(builder_).finish();
  }

 private:
  /// A parameter's gradient may go straight into its accumulator, so it is followed only where it is kept.
  void extend_lineages() {
    for (Lineage& lineage : builder_.graph().lineages) {
      const auto found = gradients_.find(lineage.value);
      if (found != gradients_.end() && (builder_.graph().keeps_lineages || !views_parameter_[lineage.value]))
        lineage.gradient = found->second;
    }
  }

  /// A parameter and its views have a sum for each origin that uses them, and are visited with that origin.
  GradientSum& sum_for(Value x) {
    const Origin origin = views_parameter_[x.index()] ? builder_.origin() : x.node().origin;
    return pending_.try_emplace({origin, x.index()}, x.shape()).first->second;
  }

  void propagate(Value y, Value dy) {
    if (const auto* parameter = y.node().as<Parameter>()) {
      builder_.graph().gradients.push_back({parameter->index, dy.index(), builder_.origin()});
    } else if (const auto* unpack = y.node().as<Unpack>()) {
      gather_for_call(y.input(0), unpack->result, dy);
    } else if (y.node().as<Opaque>()) {
      const std::vector<Value> gradients = invoke_backward(y, result_gradients_.at(y.index()));
      for (std::size_t position = 0; position < gradients.size(); ++position) {
        if (varies_[y.input(position).index()]) sum_for(y.input(position)).add(gradients[position]);
      }
    } else if (const auto* slice = y.node().as<Slice>()) {
      sum_for(y.input(0)).add_slice(*slice, dy);
    } else if (const std::optional<Value> unguarded = guarded_softmax(y)) {
      // Node by node, the NaNs that the guard hides would come back in the gradient.
      sum_for(unguarded->input(0)).add(softmax_derivative(y, dy));
    } else if (const std::optional<LogitChunks> chunks = chunks_for(y, dy)) {
      propagate_in_chunks(*chunks, y, dy);
    } else {
      for (std::size_t position = 0; position < y.node().inputs.size(); ++position) {
        const Value x = operand_of(y, position);
        if (!varies_[x.index()]) continue;
        if (const std::optional<Value> dx = derivative(y, position, dy)) sum_for(x).add(*dx);
      }
    }
  }

  /// By node, whether it is computed from `source`.
  std::vector<bool> descendants_of(Value source) const {
    std::vector<bool> descends(builder_.node_count());
    for (NodeIndex index = source.index(); index < builder_.node_count(); ++index)
      descends[index] = index == source.index() || reads_any(builder_.node(index), descends);
    return descends;
  }

  /// The gradient must be known without the likelihoods, as it is for any weighted sum of them.
  std::optional<LogitChunks> chunks_for(Value y, Value dy) {
    const auto chunks = LogitChunks::of(y, [&](Value x) { return reader_counts_[x.index()] == 1; });
    if (!chunks || builder_.graph().chunked_loss || descendants_of(y)[dy.index()]) return std::nullopt;
    Value weight = chunks->product().input(1);
    if (!varies_[weight.index()]) return chunks;
    while (only_rearranges(weight.node()) && !weight.node().as<Slice>()) weight = weight.input(0);
    return weight.node().as<Parameter>() ? chunks : std::nullopt;
  }

  /// Moves the output projection and the loss into the backward pass, where each chunk of logits is made,
  /// scored and differentiated before the next. So nothing is computed twice.
  void propagate_in_chunks(const LogitChunks& chunks, Value y, Value dy) {
    const Value hidden = chunks.product().input(0);
    const Value weight = chunks.product().input(1);
    std::vector<Value> likelihoods;
    std::vector<Value> hidden_gradients;
    for (std::int64_t number = 0; number < chunks.count(); ++number) {
      const auto [product, scored] = chunks.make(number, std::identity{});
      likelihoods.push_back(scored);
      const Value dz = cast(*derivative(scored, 0, chunks.rows_of(dy, number)), product.element());
      if (varies_[hidden.index()]) hidden_gradients.push_back(*derivative(product, 0, dz));
      if (varies_[weight.index()])
        assign_gradient(weight, reshape(*derivative(product, 1, dz), weight.shape()));
      if (const std::optional<Value> bias = chunks.bias(); bias && varies_[bias->index()])
        sum_for(*bias).add(reshape(sum(dz, {0}), bias->shape()));
    }
    if (varies_[hidden.index()]) sum_for(hidden).add(reshape(concat(hidden_gradients, 0), hidden.shape()));

    Graph& graph = builder_.graph();
    NodeIndex& loss = graph.outputs.front().node;
    graph.fused.push_back({chunks.product().node().origin, builder_.node(loss).origin});
    graph.chunked_loss = builder_.origin();
    loss = repeated_with(y, reshape(concat(likelihoods, 0), y.shape()), loss).index();
  }

  /// Straight into the accumulator, so that no sum of such gradients is held beside it.
  void assign_gradient(Value x, Value dx) {
    for (; !x.node().as<Parameter>(); x = x.input(0)) dx = *derivative(x, 0, dx);
    propagate(x, dx);
  }

  /// Computes `result` anew, from a stand-in for a value that it follows from.
  Value repeated_with(Value replaced, Value stand_in, NodeIndex result) {
    std::map<NodeIndex, Value> repeated{{replaced.index(), stand_in}};
    for (NodeIndex index = replaced.index() + 1; index <= result; ++index) {
      const Node& node = builder_.node(index);
      if (std::ranges::none_of(node.inputs, [&](NodeIndex input) { return repeated.contains(input); }))
        continue;
      const auto inputs = transformed(node.inputs, [&](NodeIndex input) {
        return repeated.contains(input) ? repeated.at(input) : Value{builder_, input};
      });
      repeated.emplace(index, builder_.add(node.operation, inputs, node.type));
    }
    return repeated.at(result);
  }

  /// A routine's backward runs once, for all of its results. The call's own sum only books its visit.
  void gather_for_call(Value call, std::size_t result, Value dy) {
    const std::size_t count = call.node().as<Opaque>()->routine->results.size();
    const auto [entry, is_first] = result_gradients_.try_emplace(call.index(), count);
    entry->second[result] = dy;
    if (is_first) sum_for(call).add(call);
  }

  Builder builder_;
  std::vector<bool> varies_;  ///< With a trained parameter.
  std::vector<bool> views_parameter_;
  std::vector<int> reader_counts_;
  std::map<std::pair<Origin, NodeIndex>, GradientSum> pending_;
  std::map<NodeIndex, NodeIndex> gradients_;  ///< By value, if there are lineages.
  std::map<NodeIndex, std::vector<std::optional<Value>>> result_gradients_;  ///< By Opaque node.
};

}  // namespace

Graph differentiate(Graph graph, const std::vector<bool>& trainable) {
  ensure(graph.outputs.size() == 1 && element_count(graph.nodes[graph.outputs[0].node].type.shape) == 1,
         "the only output is a scalar loss");
  // Merging first leaves one node for each parameter.
  graph = merge_repeats(BackwardPass{merge_repeats(std::move(graph)), trainable}.run());
  for (const auto rule : {simplify, absorb_addend}) {
    graph = Rewriter::apply(std::move(graph), [&](Rewriter& rewriter, Value old) {
      // The loss's square has stayed a power until now, since that has the shorter derivative.
      return old.node().backward || is(old, BinaryFunction::power) ? rule(rewriter, old) : std::nullopt;
    });
  }
  return keep_attention_statistics(std::move(graph));
}

}  // namespace troupe::graph
