#include "graph/fuse.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/elements.h"
#include "graph/algebra.h"
#include "graph/experts.h"
#include "graph/inspect.h"
#include "graph/simplify.h"

namespace troupe::graph {
namespace {

/// Applies a formula for the last axis to `axes` taken together.
Value along_axes(Value x, const Axes& axes, const std::function<Value(Value)>& formula) {
  Axes order = all_axes(x);
  const auto folded = std::ranges::stable_partition(
      order, [&](std::int64_t axis) { return !std::ranges::binary_search(axes, axis); });
  const Value moved = transpose(x, order);
  Shape merged(moved.shape().begin(), moved.shape().end() - std::ssize(folded));
  merged.push_back(-1);
  return transpose(reshape(formula(reshape(moved, merged)), moved.shape()), inverse_order(order));
}

/// Knows softmax, normalisation and GELU by their algebra. Each is a formula in two atoms, the second
/// computed from the first.
class Recognizer {
 public:
  Recognizer(const Algebra& algebra, Rewriter& rewriter, Value root)
      : algebra_(algebra), rewriter_(rewriter), root_(root) {}

  std::optional<Value> recognize() {
    const Polynomial found = algebra_.expand(root_);
    const std::vector<Value> atoms = atoms_of(found, root_.builder());
    if (atoms.size() != 2 || atoms[0].type() != root_.type()) return std::nullopt;
    const NodeIndex x = atoms[0].index();
    const NodeIndex y = atoms[1].index();
    if (holds(found, {{{{x, 1}}, 0.5}, {{{x, 1}, {y, 1}}, 0.5}})) return gelu(atoms[0], atoms[1]);
    if (holds(found, {{{{x, 1}, {y, -0.5}}, 1}})) return normalization(atoms[0], atoms[1]);
    if (holds(found, {{{{x, 1}, {y, -1}}, 1}})) return softmax_from(atoms[0], atoms[1], false);
    if (holds(found, {{{{x, 1}}, 1}, {{{y, 1}}, -1}})) return log_softmax(atoms[0], atoms[1]);
    return std::nullopt;
  }

 private:
  /// Given x * (1 + curve) / 2.
  std::optional<Value> gelu(Value x, Value curve) {
    const bool exact = is(curve, UnaryFunction::erf);
    if (!exact && !is(curve, UnaryFunction::tanh)) return std::nullopt;
    const Monomial linear{{x.index(), 1}};
    const Monomial cubic{{x.index(), 3}};
    const double slope = std::sqrt(2 / std::numbers::pi);
    const Polynomial expected = exact ? Polynomial{{linear, 1 / std::numbers::sqrt2}}
                                      : Polynomial{{linear, slope}, {cubic, slope * 0.044715}};
    const auto input = holds(algebra_.term(curve.input(0)), expected) ? absorb_from(x) : std::nullopt;
    if (!input) return std::nullopt;
    return unary(exact ? UnaryFunction::gelu : UnaryFunction::gelu_tanh, *input);
  }

  /// Given y / sqrt(variance).
  std::optional<Value> normalization(Value y, Value variance) {
    Polynomial found = algebra_.expand(variance);
    const auto constant = found.extract(Monomial{});
    const std::vector<Value> atoms = atoms_of(found, root_.builder());
    const Axes* axes = atoms.size() == 1 ? folded_axes(atoms[0], Reduction::sum, y, 2) : nullptr;
    if (!axes) return std::nullopt;
    const double share = static_cast<double>(atoms[0].count()) / static_cast<double>(y.count());
    if (!holds(found, {{{{atoms[0].index(), 1}}, share}})) return std::nullopt;

    const std::optional<Value> uncentered = absorb_shift(y, Reduction::sum, *axes, share);
    const std::optional<Value> input = uncentered ? uncentered : absorb_from(y);
    if (!input) return std::nullopt;
    const kernels::Normalize kind{uncentered.has_value(), constant ? constant.mapped() : 0};
    return along_axes(*input, *axes, [&](Value x) { return normalize(kind, x, scalar_like(x, 1), {}); });
  }

  /// Given powers / total, or its logarithm.
  std::optional<Value> softmax_from(Value powers, Value total, bool logarithm) {
    const Axes* axes = folded_axes(total, Reduction::sum, powers, 1);
    if (!axes || !is(powers, UnaryFunction::exp)) return std::nullopt;
    std::optional<Value> input = absorb_shift(powers.input(0), Reduction::maximum, *axes, 1);
    if (!input) input = absorb_from(powers.input(0));
    if (!input) return std::nullopt;
    return along_axes(*input, *axes, [&](Value x) { return softmax(x, -1, logarithm); });
  }

  /// Given x - offset.
  std::optional<Value> log_softmax(Value x, Value offset) {
    if (!is(offset, UnaryFunction::log) || !offset.input(0).node().as<kernels::Reduce>()) return std::nullopt;
    const Value powers = offset.input(0).input(0);
    if (!is(powers, UnaryFunction::exp) || algebra_.atom(powers.input(0)) != x.index()) return std::nullopt;
    return softmax_from(powers, offset.input(0), true);
  }

  /// The axes along which `folded` is the reduction of x to the power of `exponent`, if it is one.
  const Axes* folded_axes(Value folded, Reduction reduction, Value x, double exponent) const {
    const auto* reduce = folded.node().as<kernels::Reduce>();
    const bool suits = reduce && reduce->reduction == reduction && folded.input(0).shape() == x.shape() &&
                       holds(algebra_.term(folded.input(0)), {{{{algebra_.atom(x), exponent}}, 1}});
    return suits ? &reduce->axes : nullptr;
  }

  /// Absorbs from x, if `shifted` is x - share * reduction(x).
  std::optional<Value> absorb_shift(Value shifted, Reduction reduction, const Axes& axes, double share) {
    const Polynomial found = algebra_.expand(shifted);
    const std::vector<Value> atoms = atoms_of(found, root_.builder());
    if (atoms.size() != 2 || atoms[0].type() != root_.type()) return std::nullopt;
    const Axes* shift_axes = folded_axes(atoms[1], reduction, atoms[0], 1);
    const Polynomial expected{{{{atoms[0].index(), 1}}, 1}, {{{atoms[1].index(), 1}}, -share}};
    return shift_axes && *shift_axes == axes && holds(found, expected) ? absorb_from(atoms[0]) : std::nullopt;
  }

  /// Fuses all between `operand` and the root, unless some of it is read elsewhere. Gives the renewed
  /// operand.
  std::optional<Value> absorb_from(Value operand) {
    std::map<NodeIndex, int> reads;
    std::optional<Value> reached;
    Origin first = root_.node().origin;
    for (std::vector open{root_}; !open.empty();) {
      const Value inner = open.back();
      open.pop_back();
      first = std::min(first, inner.node().origin);
      for (const Value input : inputs_of(inner)) {
        if (algebra_.atom(input) == algebra_.atom(operand)) {
          reached = input;
        } else if (!uniform_number(input) && ++reads[input.index()] == 1) {
          open.push_back(input);
        }
      }
    }
    const auto is_private = [&](const auto& read) {
      return rewriter_.readers({root_.builder(), read.first}) == read.second;
    };
    if (!reached || !std::ranges::all_of(reads, is_private)) return std::nullopt;
    rewriter_.record_fusion(first);
    return rewriter_.renewed(*reached);
  }

  bool holds(const Polynomial& found, const Polynomial& expected) const {
    return agree(found, expected, root_.element());
  }

  const Algebra& algebra_;
  Rewriter& rewriter_;
  Value root_;
};

Graph recognize_formulas(Graph graph) {
  const Algebra algebra{graph};
  return Rewriter::apply(std::move(graph), [&](Rewriter& rewriter, Value old) {
    const bool may_end_one = old.node().as<kernels::Binary>() && is_floating(old.element());
    return may_end_one ? Recognizer{algebra, rewriter, old}.recognize() : std::nullopt;
  });
}

/// Kernels compute half types in float32 anyway, so casts to it and back around one of them add nothing.
std::optional<Value> absorb_casts(Rewriter& rewriter, Value old) {
  if (!old.node().as<kernels::Cast>() || !is_half(old.element())) return std::nullopt;
  const Value wide = old.input(0);
  const Node& node = wide.node();
  const bool suits =
      node.as<kernels::Softmax>() || node.as<kernels::Normalize>() || node.as<kernels::Unary>();
  if (!suits || wide.element() != ElementType::float32 || rewriter.readers(wide) != 1) return std::nullopt;

  Origin first = node.origin;
  std::vector<Value> inputs;
  for (std::size_t position = 0; position < node.inputs.size(); ++position) {
    const Value input = wide.input(position);
    if (input.node().as<kernels::Cast>() && input.input(0).element() == old.element()) {
      inputs.push_back(rewriter.renewed(input.input(0)));
      if (position == 0 && rewriter.readers(input) == 1) first = input.node().origin;
    } else if (uniform_number(input) == 1) {
      inputs.push_back(full(rewriter.renewed(input).builder(), {old.element(), input.shape()}, 1));
    } else {
      return std::nullopt;
    }
  }
  rewriter.record_fusion(first);
  return inputs[0].builder().add(node.operation, inputs, old.type());
}

/// Makes the multiplication or addition of a vector that follows a normalisation its scale or bias.
Rewriter::Rule absorb_affine(BinaryFunction function) {
  return [function](Rewriter& rewriter, Value old) -> std::optional<Value> {
    if (!is(old, function)) return std::nullopt;
    const bool scales = function == BinaryFunction::multiply;
    for (const std::size_t side : {0, 1}) {
      const Value normalized = old.input(side);
      const Value vector = unbroadcast(old.input(1 - side));
      const auto* kind = normalized.node().as<kernels::Normalize>();
      if (!kind || rewriter.readers(normalized) != 1 || normalized.node().inputs.size() != 2) continue;
      if (vector.count() != vector.size(-1) || (scales && uniform_number(normalized.input(1)) != 1)) continue;
      rewriter.record_fusion(normalized.node().origin);
      const Value x = rewriter.renewed(normalized.input(0));
      return scales ? normalize(*kind, x, rewriter.renewed(vector), {})
                    : normalize(*kind, x, rewriter.renewed(normalized.input(1)), rewriter.renewed(vector));
    }
    return std::nullopt;
  };
}

/// Picking one class in each row of a logarithmic softmax, as a model's own loss does, needs no other.
std::optional<Value> absorb_log_softmax(Rewriter& rewriter, Value old) {
  const auto* gather = old.node().as<kernels::Gather>();
  if (!gather || old.size(gather->axis) != 1 || rewriter.readers(old.input(0)) != 1) return std::nullopt;
  const auto* view = old.input(0).node().as<Transpose>();
  const Axes order = view ? view->permutation : all_axes(old);
  const Value logarithms = view ? old.input(0).input(0) : old.input(0);
  const auto* softmax = logarithms.node().as<kernels::Softmax>();
  if (!softmax || !softmax->logarithm || rewriter.readers(logarithms) != 1 ||
      order[gather->axis] != old.rank() - 1)
    return std::nullopt;
  rewriter.record_fusion(logarithms.node().origin);
  const Value labels = transpose(rewriter.renewed(old.input(1)), inverse_order(order));
  const Value picked = labels.builder().add(kernels::LogLikelihood{gather->wraps},
                                            {rewriter.renewed(logarithms.input(0)), labels},
                                            {widened(old.element()), labels.shape()});
  return transpose(cast(picked, old.element()), order);
}

/// In ascending order, and with those that share a model node joined.
std::vector<FusedSpan> joined_spans(std::vector<FusedSpan> spans) {
  std::ranges::sort(spans, {}, &FusedSpan::first);
  std::vector<FusedSpan> joined;
  for (const FusedSpan& span : spans) {
    if (joined.empty() || joined.back().last < span.first) joined.push_back(span);
    joined.back().last = std::max(joined.back().last, span.last);
  }
  return joined;
}

}  // namespace

Graph fuse(Graph graph, Masks masks) {
  graph = recognize_formulas(Rewriter::apply(merge_repeats(std::move(graph)), simplify));
  graph = fuse_attention(Rewriter::apply(std::move(graph), absorb_casts), masks);
  // Each pass copies the graph, so rules for different kinds of node share one.
  const auto absorb_gathers = [](Rewriter& rewriter, Value old) {
    return old.node().as<kernels::Gather>() ? absorb_log_softmax(rewriter, old)
                                            : absorb_gathered_matrices(rewriter, old);
  };
  for (const Rewriter::Rule& rule : {Rewriter::Rule{absorb_gathers}, absorb_affine(BinaryFunction::multiply),
                                     absorb_affine(BinaryFunction::add), Rewriter::Rule{absorb_addend}}) {
    graph = Rewriter::apply(std::move(graph), rule);
  }
  graph.fused = joined_spans(std::move(graph.fused));
  return graph;
}

}  // namespace troupe::graph
