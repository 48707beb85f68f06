#include "graph/single_row.h"

#include <algorithm>
#include <map>

#include "graph/inspect.h"

namespace troupe::graph {
namespace {

/// A lookup of one known index is a slice, and one among constants is its result.
std::optional<Value> simpler_lookup(Value y, std::int64_t axis) {
  Builder& builder = y.builder();
  if (builder.is_constant(y) && y.count() <= evaluated_elements_max)
    return builder.literal(builder.evaluate(y));
  const Value indices = unbroadcast(y.input(1));
  if (y.size(axis) != 1 || !builder.is_constant(indices) || indices.count() > evaluated_elements_max)
    return std::nullopt;
  const Tensor listed = builder.evaluate(indices);
  const auto [least, most] = std::ranges::minmax(listed.values<std::int64_t>());
  if (least != most || least < 0 || least >= y.input(0).size(axis)) return std::nullopt;
  return slice(y.input(0), axis, least, 1);
}

/// A slice that takes one part of a concatenation is that part.
std::optional<Value> simpler_slice(Value y, const Slice& view) {
  const Value whole = y.input(0);
  const auto* concat = whole.node().as<kernels::Concat>();
  if (!concat || std::ranges::count(view.step, 1) != y.rank()) return std::nullopt;
  std::int64_t start = 0;
  for (const Value part : inputs_of(whole)) {
    if (start == view.start[concat->axis] && part.shape() == y.shape()) return part;
    start += part.size(concat->axis);
  }
  return std::nullopt;
}

/// A stack of matrices times one matrix is a single tall product.
std::optional<Value> simpler_product(Value y) {
  Value right = y.input(1);
  const Strides strides = layout_of(right).operand.strides;
  for (std::int64_t axis = 0; axis < y.rank() - 2; ++axis) {
    if (right.size(axis) > 1 && strides[axis] != 0) return std::nullopt;
    right = slice(right, axis, 0, 1);
  }
  const auto tall = [](Value x) { return reshape(x, {-1, x.size(-1)}); };
  if (y.rank() == 2 || right.count() == 0) return std::nullopt;
  const auto addend = y.node().inputs.size() > 2 ? std::optional{tall(y.input(2))} : std::nullopt;
  return reshape(matmul(tall(y.input(0)), tall(right), addend), y.shape());
}

std::optional<Value> simpler_spelling(Value y) {
  if (const auto* gather = y.node().as<kernels::Gather>()) return simpler_lookup(y, gather->axis);
  if (const auto* view = y.node().as<Slice>()) return simpler_slice(y, *view);
  return y.node().as<kernels::MatMul>() ? simpler_product(y) : std::nullopt;
}

class RowRestriction {
 public:
  RowRestriction(const Graph& graph, const RowAnalysis& analysis, std::int64_t rows)
      : analysis_(analysis), rows_(rows), old_(graph) {}

  SingleRow run(std::span<const NodeIndex> roots) && {
    for (const NodeIndex root : roots) wanted_.try_emplace(own_use(root));
    for (auto use = wanted_.rbegin(); use != wanted_.rend(); ++use) {
      for (const Use& input : input_uses(use->first).value_or(std::vector<Use>{})) wanted_.try_emplace(input);
    }
    for (auto& [use, restricted] : wanted_) restricted = restrict(use).index();
    SingleRow result;
    for (const NodeIndex root : roots) result.roots.push_back(wanted_.at(own_use(root)));
    result.graph = std::move(new_).finish();
    return result;
  }

 private:
  /// A value, and the stride of the rows in it. With 0, all of it is wanted.
  using Use = std::pair<NodeIndex, std::int64_t>;

  Use own_use(NodeIndex index) const { return {index, analysis_.values[index].stride}; }

  /// Nothing for a constant whose first row is to be computed.
  std::optional<std::vector<Use>> input_uses(const Use& use) {
    const Value x{old_, use.first};
    const ValueRows& held = analysis_.values[use.first];
    const auto strides = use.second == 0    ? std::vector<std::int64_t>(x.node().inputs.size())
                         : held.stride != 0 ? held.input_strides
                                            : source_strides(x, use.second, rows_);
    if (!strides) return std::nullopt;
    std::vector<Use> inputs;
    for (const NodeIndex input : x.node().inputs) inputs.emplace_back(input, (*strides)[inputs.size()]);
    return inputs;
  }

  Value restrict(const Use& use) {
    const auto [index, stride] = use;
    const Value x{old_, index};
    const auto digit = stride != 0 ? RowDigit::at_stride(x.shape(), stride, rows_) : std::nullopt;
    TensorType type = x.type();
    if (digit) type.shape[digit->axis] /= rows_;
    if (stride != 0 && !digit) type.shape = {x.count() / rows_};
    if (x.node().as<Opaque>()) type.shape = {1};  // Its results say how large it is.

    new_.set_origin(x.node().origin);
    const std::optional<std::vector<Use>> uses = input_uses(use);
    if (!uses) {
      const Value first_row = slice(reshape(x, {-1, rows_, stride}), 1, 0, 1);
      return new_.literal(old_.evaluate(reshape(first_row, type.shape)));
    }
    if (const auto* literal = x.node().as<Literal>()) return new_.literal(literal->tensor);

    std::vector<Value> inputs;
    for (const Use& input : *uses) inputs.emplace_back(new_, wanted_.at(input));
    if (const auto& indexed = analysis_.values[index].indexed; indexed && new_.is_constant(inputs[1]))
      inputs[1] = places_in_row(inputs[1], *indexed, x.input(0).size(indexed->axis));
    const Value y = new_.add(restricted(x.node().operation, digit), inputs, std::move(type));
    return simpler_spelling(y).value_or(y);
  }

  Operation restricted(Operation operation, const std::optional<RowDigit>& digit) const {
    auto* primitive = std::get_if<kernels::Primitive>(&operation);
    if (auto* random = std::get_if<kernels::Random>(primitive)) random->elements_per_row = 0;
    return digit ? for_rows(std::move(operation), *digit, 1) : operation;
  }

  /// Renumbers the first row's places along an axis of `size`, for when the other rows are gone.
  static Value places_in_row(Value indices, RowDigit indexed, std::int64_t size) {
    const Value places = modulo(unbroadcast(indices), size);
    return broadcast_to(places / indexed.period() * indexed.inner + modulo(places, indexed.inner),
                        indices.shape());
  }

  const RowAnalysis& analysis_;
  std::int64_t rows_;
  Builder old_;
  Builder new_;
  std::map<Use, NodeIndex> wanted_;
};

}  // namespace

SingleRow single_row(const Graph& graph, const RowAnalysis& analysis, std::int64_t rows,
                     std::span<const NodeIndex> roots) {
  return RowRestriction{graph, analysis, rows}.run(roots);
}

}  // namespace troupe::graph
