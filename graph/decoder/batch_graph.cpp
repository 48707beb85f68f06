#include "graph/decoder/batch_graph.h"

#include "graph/decoder/positions.h"
#include "graph/inspect.h"
#include "kernels/pages.h"
#include "kernels/sampling.h"

namespace troupe::graph {
namespace {

class BatchGraphMaker {
 public:
  BatchGraphMaker(const CausalGraph& causal, BatchShape shape, std::int64_t context, std::int64_t page_count)
      : causal_(causal),
        shape_(shape),
        page_count_(page_count),
        types_(batch_inputs(shape, context, causal.vocabulary)),
        old_(causal.graph),
        is_for_all_(causal.graph.nodes.size(), shape.sampled == shape.tokens),
        values_(causal.graph.nodes.size()) {
    for (auto index = static_cast<NodeIndex>(is_for_all_.size()); index-- > 0;) {
      const Node& node = old_.node(index);
      if (causal.windows.contains(index) || node.as<Input>()) is_for_all_[index] = true;
      for (const NodeIndex input : node.inputs) is_for_all_[input] = is_for_all_[input] || is_for_all_[index];
    }
  }

  ProbedGraph make(std::span<const Signature> watched) && {
    std::multimap<NodeIndex, const Signature*> due;
    for (const Signature& signature : watched) {
      const std::vector<NodeIndex> outputs =
          transformed(signature.outputs, std::bind_front(&BatchGraphMaker::node_of, this));
      if (!outputs.empty() && std::ranges::max(outputs) != Lineage::lost)
        due.emplace(std::ranges::max(outputs), &signature);
    }
    for (NodeIndex index = 0; index < std::ssize(values_); ++index) {
      new_.set_origin(old_.node(index).origin);
      if (causal_.holds_tokens(index)) values_[index] = rewrite({old_, index});
      for (auto [entry, end] = due.equal_range(index); entry != end; ++entry) probe(*entry->second);
    }
    const NodeIndex output = causal_.graph.outputs.front().node;
    new_.set_origin(old_.node(output).origin);
    const Value logits = reshape(sampled_part(output), {shape_.sampled, causal_.vocabulary});
    const Value chosen =
        new_.add(kernels::SampleToken{}, {logits, input(batch::settings), input(batch::seen)},
                 {ElementType::float64, {shape_.sampled, kernels::fields_in<kernels::SampledToken>}});
    new_.graph().outputs = {{std::string{batch::chosen}, chosen.index()}};
    new_.graph().fused = causal_.graph.fused;
    std::vector<bool> is_added(new_.node_count());
    for (const Probe& probe : probes_) is_added[probe.copy] = true;
    return {std::move(new_).finish(), std::move(probes_), std::move(is_added)};
  }

 private:
  Value input(std::string_view name) { return new_.input(name, types_.find(name)->second); }
  std::int64_t stride_of(NodeIndex node) const { return causal_.tokens.values[node].stride; }
  std::int64_t count_for(NodeIndex node) const { return is_for_all_[node] ? shape_.tokens : shape_.sampled; }

  Value rewrite(Value y) {
    const ValueRows& held = causal_.tokens.values[y.index()];
    const std::int64_t count = count_for(y.index());
    const TensorType type = resized(y.type(), held.stride, causal_.length, count);
    if (y.node().as<Input>()) return reshape(cast(input(batch::tokens), y.element()), type.shape);
    if (causal_.windows.contains(y.index())) return reshape(attend(y), type.shape);

    std::vector<Value> inputs;
    for (const NodeIndex x : y.node().inputs) {
      const std::int64_t stride = held.input_strides[inputs.size()];
      if (causal_.holds_tokens(x)) {
        inputs.push_back(is_for_all_[y.index()] ? *values_[x] : sampled_part(x));
      } else if (held.indexed && inputs.size() == 1) {
        inputs.push_back(
            own_places(y.input(1), stride, *held.indexed, y.input(0).size(held.indexed->axis), count));
      } else {
        inputs.push_back((is_for_all_[y.index()] ? all_positions_ : sampled_positions()).rewrite(x, stride));
      }
    }
    const std::optional<RowDigit> digit = RowDigit::at_stride(y.shape(), held.stride, causal_.length);
    return new_.add(digit ? for_rows(y.node().operation, *digit, count) : y.node().operation, inputs, type);
  }

  Value sampled_part(NodeIndex node) {
    if (count_for(node) == shape_.sampled) return *values_[node];
    if (const auto known = sampled_parts_.find(node); known != sampled_parts_.end()) return known->second;
    const Value picked =
        gather(reshape(*values_[node], {-1, shape_.tokens, stride_of(node)}), input(batch::sampled), 1);
    const TensorType type = resized(old_.node(node).type, stride_of(node), causal_.length, shape_.sampled);
    return sampled_parts_.emplace(node, reshape(picked, type.shape)).first->second;
  }

  PositionRewriter& sampled_positions() {
    if (sampled_positions_) return *sampled_positions_;
    // Its readers keep their own origins, which may be any.
    const Origin reader = new_.origin();
    new_.set_origin(0);
    sampled_positions_.emplace(causal_, old_, gather(input(batch::positions), input(batch::sampled), 0));
    new_.set_origin(reader);
    return *sampled_positions_;
  }

  /// For indices that name each token's own places on an axis of `size`, as a mixture of experts has them.
  Value own_places(Value indices, std::int64_t stride, RowDigit indexed, std::int64_t size,
                   std::int64_t count) {
    const Value list = unbroadcast(indices);
    const RowDigit digit = *RowDigit::at_stride(indices.shape(), stride, causal_.length);
    const std::int64_t inner = digit.stride(list.shape());
    const Value first = modulo(slice(reshape(list, {-1, causal_.length, inner}), 1, 0, 1), size);
    const Value places = new_.literal(
        old_.evaluate(first / indexed.period() * (indexed.inner * count) + modulo(first, indexed.inner)));
    const Value all = places + along(iota(new_, count) * indexed.inner, 1, 3);
    return broadcast_to(reshape(all, resized(list.type(), inner, causal_.length, count).shape),
                        resized(indices.type(), stride, causal_.length, count).shape);
  }

  /// Whatever an exporter has folded into the batch or among the queries becomes more heads.
  Value attend(Value y) {
    const std::int64_t count = shape_.tokens;
    const auto by_token = [&](std::size_t position) {
      const Value x = *values_[y.node().inputs[position]];
      return reshape(swap_axes(x, 0, 1), {count, -1, x.size(3)});
    };
    const Value keys = by_token(1);
    const Value values = by_token(2);
    const kernels::PageLayout layout{keys.size(1), keys.size(2), values.size(2)};
    const Value pages = new_.add(kernels::StorePages{layer_count_++}, {keys, values, input(batch::slots)},
                                 {keys.element(), layout.shape(page_count_)});

    const std::int64_t inner = RowDigit::at_stride(y.shape(), stride_of(y.index()), causal_.length)->inner;
    const Axes order{2, 0, 4, 1, 3, 5};
    const Value apart = transpose(
        reshape(*values_[y.node().inputs[0]], {y.size(0), -1, count, inner, y.size(2), layout.key_size}),
        order);
    const Value queries = reshape(apart, {count, -1, layout.key_size});
    const kernels::Attention& attention = *y.node().as<kernels::Attention>();
    const Value result =
        new_.add(kernels::PagedAttention{attention.scale, attention.soft_cap, causal_.windows.at(y.index())},
                 {queries, pages, input(batch::positions), input(batch::sequences), input(batch::tables)},
                 {y.element(), with_size(queries.shape(), 2, layout.value_size)});
    return transpose(reshape(result, with_size(apart.shape(), 5, layout.value_size)), inverse_order(order));
  }

  /// Lost for a tensor that holds no tokens, or that fusion did away with.
  NodeIndex node_of(const Signature::Port& port) const {
    const std::vector<Lineage>& lineages = causal_.graph.lineages;
    const NodeIndex node = port.node < std::ssize(lineages) ? lineages[port.node].value : Lineage::lost;
    return node != Lineage::lost && causal_.holds_tokens(node) ? node : Lineage::lost;
  }

  void probe(const Signature& signature) {
    for (const Probe::Role role : {Probe::Role::input, Probe::Role::output}) {
      for (int position = 0;
           const Signature::Port& port : role == Probe::Role::input ? signature.inputs : signature.outputs) {
        if (const NodeIndex node = node_of(port); node != Lineage::lost && values_[node]) {
          new_.set_origin(std::max(new_.origin(), values_[node]->node().origin));
          const Value copy = new_.add(kernels::Cast{}, {*values_[node]}, values_[node]->type());
          probes_.push_back({signature.origin, role, position, port.name, copy.type(), copy.index()});
        }
        ++position;
      }
    }
    probes_.back().ends_group = true;
  }

  const CausalGraph& causal_;
  BatchShape shape_;
  std::int64_t page_count_;
  std::map<std::string, TensorType, std::less<>> types_;
  Builder old_;
  Builder new_;
  std::vector<bool> is_for_all_;  ///< By node: whether it is computed for every token, or for the sampled.
  std::vector<std::optional<Value>> values_;
  std::map<NodeIndex, Value> sampled_parts_;
  PositionRewriter all_positions_{causal_, old_, input(batch::positions)};
  std::optional<PositionRewriter> sampled_positions_;
  std::int32_t layer_count_ = 0;
  std::vector<Probe> probes_;
};

}  // namespace

std::map<std::string, TensorType, std::less<>> batch_inputs(BatchShape shape, std::int64_t context,
                                                            std::int64_t vocabulary) {
  using enum ElementType;
  std::map<std::string, TensorType, std::less<>> types;
  for (const std::string_view name : {batch::tokens, batch::positions, batch::sequences, batch::slots})
    types.emplace(name, TensorType{int64, {shape.tokens}});
  types.emplace(batch::tables,
                TensorType{int32, {shape.sequences(), divide_up(context, kernels::page_tokens)}});
  types.emplace(batch::sampled, TensorType{int64, {shape.sampled}});
  types.emplace(batch::settings,
                TensorType{float64, {shape.sampled, kernels::fields_in<kernels::SamplingSettings>}});
  types.emplace(batch::seen, TensorType{uint8, {shape.sampled, divide_up<std::int64_t>(vocabulary, 8)}});
  return types;
}

ProbedGraph batch_graph(const CausalGraph& causal, BatchShape shape, std::int64_t context,
                        std::int64_t page_count, std::span<const Signature> watched) {
  return BatchGraphMaker{causal, shape, context, page_count}.make(watched);
}

}  // namespace troupe::graph
