#include "graph/rows.h"

#include <algorithm>
#include <set>

#include "base/elements.h"
#include "base/errors.h"
#include "base/text.h"
#include "graph/inspect.h"
#include "graph/opaque.h"

namespace troupe::graph {
namespace {

constexpr std::string_view depends_on_place = "treats a row differently by its place in the batch";

// In these reasons, {0} stands for "row" or "token".
constexpr std::string_view not_followed = "rearranges the {0}s in a way that cannot be followed";

enum class Followed : std::uint8_t { rows, tokens };

/// What is known of the rows in one value.
struct HeldRows : ValueRows {
  /// Set for integers that also depend on the row's number, as `row * length + last_token` does: the constant
  /// that they are when the data's share is 0. Such a value is harmless if it only indexes its own row.
  std::optional<Value> numbering;
};

/// Where a node's inputs must have the rows for its output to have them at `output`.
struct Alignment {
  RowDigit output;
  std::vector<std::optional<RowDigit>> inputs;
  bool is_indexed = false;  ///< The indices name each row's own places, and have been judged.
};

std::string_view mixing_by(const Node& node) {
  if (is_product(node)) return "sums products across {0}s";
  if (node.as<kernels::Attention>()) return "attends across {0}s";
  if (node.as<kernels::Softmax>() || node.as<kernels::Normalize>() || node.as<kernels::LogLikelihood>())
    return "normalises across {0}s";
  const bool moves = node.is_view() || node.as<kernels::Pad>() || node.as<kernels::Concat>() ||
                     node.as<kernels::Gather>() || node.as<kernels::Scatter>();
  return moves ? "picks or moves {0}s" : "sums or compares across {0}s";
}

class RowTracker {
 public:
  RowTracker(const Graph& graph, std::int64_t rows, Followed followed)
      : builder_(graph), rows_(rows), followed_(followed) {}

  RowAnalysis run(std::span<const std::string> split_inputs) && {
    const NodeIndex count = builder_.node_count();
    for (NodeIndex index = 0; index < count; ++index) {
      const Value y{builder_, index};
      builder_.set_origin(y.node().origin);
      const auto* input = y.node().as<Input>();
      const bool is_split = input && std::ranges::count(split_inputs, input->name) > 0;
      held_.push_back(is_split ? split(y, input->name) : try_to_follow(y));
    }
    RowAnalysis analysis;
    for (const Output& output : builder_.graph().outputs) {
      const Value y{builder_, output.node};
      if (held(y).numbering) held_[y.index()].obstacle = {y.node().origin, std::string{depends_on_place}};
      const std::optional<Obstacle>& obstacle = held(y).obstacle;
      if (obstacle && (!analysis.obstacle || obstacle->origin < analysis.obstacle->origin))
        analysis.obstacle = obstacle;
      analysis.outputs.push_back(describe(y));
    }
    analysis.values.assign(std::make_move_iterator(held_.begin()), std::make_move_iterator(held_.end()));
    return analysis;
  }

 private:
  const HeldRows& held(Value x) const { return held_[x.index()]; }

  std::optional<RowDigit> digit_of(Value x) const {
    return held(x).stride == 0 ? std::nullopt : RowDigit::at_stride(x.shape(), held(x).stride, rows_);
  }

  HeldRows lost(std::string_view reason) const {
    return {{.obstacle =
                 Obstacle{builder_.origin(),
                          fmt::format(fmt::runtime(reason), followed_ == Followed::rows ? "row" : "token")}}};
  }

  /// With the inputs' rows where they are.
  HeldRows holding(Value y, std::int64_t stride) const {
    HeldRows rows{{stride}};
    for (const NodeIndex input : y.node().inputs) rows.input_strides.push_back(held_[input].stride);
    return rows;
  }

  HeldRows split(Value input, const std::string& name) const {
    if (followed_ == Followed::tokens) return holding(input, 1);
    if (input.rank() == 0 || input.size(0) != rows_) {
      refuse("the input {} is {}, so it does not have {} rows", quote(name), to_string(input.type()), rows_);
    }
    return holding(input, rows_ >= 2 ? input.count() / rows_ : 0);
  }

  HeldRows try_to_follow(Value y) {
    try {
      return follow(y);
    } catch (const Refusal&) {
      return lost(not_followed);  // A numbering may be out of range where the data's real share would not be.
    }
  }

  HeldRows follow(Value y) {
    std::vector<std::size_t> holders;
    for (std::size_t position = 0; position < y.node().inputs.size(); ++position) {
      const HeldRows& input = held(y.input(position));
      if (input.obstacle) return {{.obstacle = input.obstacle}};
      if (input.stride != 0) holders.push_back(position);
    }
    if (holders.empty()) return {};
    if (y.node().as<Opaque>()) return follow_routine(y, holders);
    if (y.node().as<Unpack>()) return holding(y, y.count() / rows_);
    if (y.node().as<Reshape>()) {
      HeldRows same = holding(y, held(y.input(0)).stride);
      if (const auto& numbering = held(y.input(0)).numbering) same.numbering = reshape(*numbering, y.shape());
      return same;
    }
    for (const std::size_t position : holders) {
      if (!digit_of(y.input(position))) return lost(not_followed);
    }
    if (followed_ == Followed::tokens && y.node().as<kernels::Attention>() &&
        is_self_attention(y, held(y.input(1)), rows_))
      return follow_self_attention(y);
    if (const auto output = carry_forward(y, holders.front(), *digit_of(y.input(holders.front()))))
      return check(y, {*output, carry_back(y, *output)});
    if (indexed_axis(y.node())) return follow_indexed(y);
    // Groups can keep apart rows that were folded into the channels.
    const auto* convolution = y.node().as<kernels::Convolution>();
    return lost(convolution && convolution->groups > 1 ? not_followed : mixing_by(y.node()));
  }

  HeldRows follow_self_attention(Value y) const {
    const std::optional<RowDigit> queries = digit_of(y.input(0));
    if (!queries || queries->axis != 1 || digit_of(y.input(2)) != digit_of(y.input(1)))
      return lost(not_followed);
    if (y.node().inputs.size() > 3 && digit_of(y.input(3)))
      return lost("has a mask that depends on the {0}s");
    return holding(y, queries->stride(y.shape()));
  }

  /// A routine that keeps rows apart does so on axis 0 of its inputs and results.
  HeldRows follow_routine(Value call, const std::vector<std::size_t>& holders) {
    const kernels::Routine& routine = *call.node().as<Opaque>()->routine;
    const auto has_rows = [&](const TensorType& type) {
      return !type.shape.empty() && type.shape[0] % rows_ == 0;
    };
    const auto leads_with_rows = [&](std::size_t position) {
      const Value x = call.input(position);
      return has_rows(x.type()) && held(x).stride == x.count() / rows_ && !held(x).numbering;
    };
    if (!routine.keeps_rows_apart) return lost("has not said that its {0}s are independent");
    if (!std::ranges::all_of(holders, leads_with_rows) || !std::ranges::all_of(routine.results, has_rows))
      return lost("has a tensor whose axis 0 does not hold the {0}s");
    return holding(call, 1);
  }

  /// A gather or scatter along the rows is how exporters write x[arange(rows), ...], which mixes nothing.
  HeldRows follow_indexed(Value y) {
    const std::int64_t axis = *indexed_axis(y.node());
    const Value data = y.input(0);
    const Value indices = y.input(1);
    const std::int64_t size = data.size(axis);
    const RowDigit indexed = digit_of(data).value_or(RowDigit{axis, size / rows_, rows_});
    if (indexed.inner == 0 || size % indexed.period() != 0) return lost(mixing_by(y.node()));

    // An index that depends on data stays in its row only if there is room for it to vary there.
    const bool has_room = indexed.inner > 1 && size == indexed.period();
    const std::optional<Value> known = builder_.is_constant(indices) ? indices
                                       : has_room                    ? held(indices).numbering
                                                                     : std::nullopt;
    if (!known) return lost("picks {0}s by indices that depend on the data");
    const std::optional<RowDigit> listed = digit_of_indices(*known, indexed, size);
    if (!listed || (digit_of(indices) && digit_of(indices) != listed)) return lost(mixing_by(y.node()));
    if (listed->axis != axis) return lost(not_followed);
    return check(y, y.node().as<kernels::Gather>() ? Alignment{*listed, {indexed, listed}, true}
                                                   : Alignment{indexed, {indexed, listed, listed}, true});
  }

  HeldRows check(Value y, const Alignment& alignment) {
    HeldRows rows = holding(y, alignment.output.stride(y.shape()));
    if (alignment.is_indexed) rows.indexed = alignment.inputs[0];
    bool numbered = false;
    for (std::size_t position = 0; position < alignment.inputs.size(); ++position) {
      const Value x = y.input(position);
      const std::optional<RowDigit>& expected = alignment.inputs[position];
      if (expected) rows.input_strides[position] = expected->stride(x.shape());
      if (position == 1 && alignment.is_indexed) continue;
      if (held(x).stride != 0) {
        if (digit_of(x) != expected) return lost("pairs each {0} with the others");
        numbered |= held(x).numbering.has_value();
      } else if (expected && followed_ == Followed::rows) {
        const std::optional<bool> alike = is_alike_for_all_rows(x, rows.input_strides[position]);
        if (!alike) return lost("reads a value that may differ from row to row");
        numbered |= !*alike;
      }
    }
    return numbered ? with_numbering(y, std::move(rows)) : rows;
  }

  HeldRows with_numbering(Value y, HeldRows rows) {
    const bool indexes_data = indexed_axis(y.node()) && !builder_.is_constant(y.input(0));
    if (is_floating(y.element()) || indexes_data) return lost(depends_on_place);
    const std::vector<Value> inputs = transformed(inputs_of(y), [&](Value x) {
      return builder_.is_constant(x) ? x : held(x).numbering.value_or(full(builder_, x.type(), 0));
    });
    rows.numbering = builder_.add(y.node().operation, inputs, y.type());
    return rows;
  }

  /// For a value that depends on no row, but was given room for them: a mask, a first state, a class token.
  std::optional<bool> is_alike_for_all_rows(Value start, std::int64_t start_stride) {
    std::set<std::pair<NodeIndex, std::int64_t>> seen;
    for (std::vector open{std::pair{start.index(), start_stride}}; !open.empty();) {
      const auto [index, stride] = open.back();
      open.pop_back();
      if (alike_.contains({index, stride}) || !seen.emplace(index, stride).second) continue;
      const Value x{builder_, index};
      const Node& node = x.node();
      if (node.as<Parameter>() || node.as<Input>()) return false;
      if (node.as<Unpack>()) return std::nullopt;
      const std::optional<std::vector<std::int64_t>> strides = source_strides(x, stride, rows_);
      if (!strides && !builder_.is_constant(x)) return std::nullopt;
      if (!strides && !rows_are_equal(x, stride, rows_)) return false;
      for (std::size_t position = 0; strides && position < strides->size(); ++position) {
        if ((*strides)[position] != 0) open.emplace_back(node.inputs[position], (*strides)[position]);
      }
    }
    alike_.merge(seen);
    return true;
  }

  OutputRows describe(Value output) const {
    if (held(output).obstacle) return {OutputRows::Kind::tangled};
    if (const auto digit = digit_of(output); digit && output.size(digit->axis) == digit->period())
      return {OutputRows::Kind::along_axis, digit->axis};
    return {held(output).stride == 0 ? OutputRows::Kind::absent : OutputRows::Kind::tangled};
  }

  Builder builder_;
  std::int64_t rows_;
  Followed followed_;
  std::vector<HeldRows> held_;
  std::set<std::pair<NodeIndex, std::int64_t>> alike_;  ///< Values and strides that have passed.
};

}  // namespace

RowAnalysis analyse_rows(const Graph& graph, std::span<const std::string> split_inputs, std::int64_t rows) {
  return RowTracker{graph, rows, Followed::rows}.run(split_inputs);
}

RowAnalysis analyse_tokens(const Graph& graph, const std::string& input, std::int64_t length) {
  return RowTracker{graph, length, Followed::tokens}.run({&input, 1});
}

bool is_self_attention(Value attention, const ValueRows& keys, std::int64_t length) {
  const Shape& shape = attention.input(1).shape();
  return keys.stride == dense_strides(shape)[1] && shape[1] == length;
}

}  // namespace troupe::graph
