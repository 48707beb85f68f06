#include "graph/fuse_attention.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "graph/attention.h"
#include "graph/inspect.h"
#include "graph/masks.h"
#include "graph/rewrite.h"
#include "kernels/attention.h"

namespace troupe::graph {
namespace {

/// scale * product, perhaps under a soft cap, + the terms, with some of them replaced.
struct Scores {
  /// Either `factor` times an addend, or `factor` itself wherever a condition is not `keeps`.
  struct Term {
    Value value;
    double factor = 1;
    std::optional<bool> keeps;
    Shape shape;  ///< That the scores had where it was applied.

    /// In a row that it fills whole, such a term makes the weights equal, which no addend does.
    bool fills_finitely() const { return keeps && std::isfinite(factor); }
  };

  Value product;
  double scale = 1;
  std::vector<Term> terms;
  double soft_cap = 0;
};

/// The value that `x` is a positive multiple of, and the factor.
std::optional<std::pair<Value, double>> as_multiple(Value x) {
  const bool divides = is(x, BinaryFunction::divide);
  if (!divides && !is(x, BinaryFunction::multiply)) return std::nullopt;
  for (std::size_t side = 0; side < (divides ? 1 : 2); ++side) {
    const double number = uniform_number(x.input(1 - side)).value_or(0);
    if (number > 0 && std::isfinite(number)) return std::pair{x.input(side), divides ? 1 / number : number};
  }
  return std::nullopt;
}

/// A model whose heads share their keys may multiply them all as one tall matrix.
bool is_plain_product(Value x, bool may_be_tall) {
  return x.node().as<kernels::MatMul>() && x.node().inputs.size() == 2 && (x.rank() >= 3 || may_be_tall);
}

/// Keys or values with each head once, if they repeat their heads.
Value without_repeated_heads(Value x) {
  if (x.rank() != 4) return x;
  const bool is_merged = x.node().as<Reshape>() && x.input(0).rank() == 5;
  const Value repeated = is_merged ? x.input(0) : x;
  if (!repeated.node().as<Broadcast>()) return x;
  const Value source = repeated.input(0);
  const std::int64_t heads = is_merged ? source.size(1) : 1;
  const Shape outer{x.size(0), heads, x.size(1) / heads, x.size(2), x.size(3)};
  const Shape inner{x.size(0), heads, 1, x.size(2), x.size(3)};
  const bool suits = is_merged ? repeated.shape() == outer && source.shape() == inner
                               : source.shape() == Shape{x.size(0), 1, x.size(2), x.size(3)};
  return suits ? source : x;
}

class AttentionFuser {
 public:
  /// `masks` is null if they are proved later.
  AttentionFuser(Rewriter& rewriter, MaskReader* masks, Value root)
      : rewriter_(rewriter), masks_(masks), root_(root), first_(root.node().origin) {}

  std::optional<Value> fuse() {
    const std::optional<Value> softmax = softmax_behind(undropped(ungrouped(root_.input(0))));
    const std::optional<Scores> scores = softmax ? read_scores(softmax->input(0), terms_max) : std::nullopt;
    if (!scores || scores->product.shape() != root_.input(0).shape()) return std::nullopt;
    if (scores->terms.size() > 1 && std::ranges::any_of(scores->terms, &Scores::Term::fills_finitely))
      return std::nullopt;

    first_ = scores->product.node().origin;
    AttentionOptions options{.scale = scores->scale, .soft_cap = scores->soft_cap, .dropout = dropout_};
    Value queries = rewriter_.renewed(unscaled(factor_of(scores->product, 0), options.scale));
    const auto [keys, values] = keys_and_values(factor_of(scores->product, 1), options.scale);
    if (!factors_.empty()) {
      Value factor = rewriter_.renewed(factors_.front());
      for (const Value other : std::span{factors_}.subspan(1)) factor = factor * rewriter_.renewed(other);
      queries = queries * factor;
    }
    options.diagonal = diagonal_of(*scores);
    if (!options.diagonal && !scores->terms.empty()) {
      const auto renewed = [&](Value old) { return rewriter_.renewed(old); };
      const Value mask = mask_of(*scores, renewed);
      if (scores->terms[0].fills_finitely()) {
        const Value is_filled = less(reduce(Reduction::maximum, mask, {-1}), 0);
        queries = select(is_filled, scalar_like(queries, 0), queries);
      }
      options.mask = root_.rank() == 4 ? mask : with_heads(broadcast_to(mask, scores->product.shape()));
    }
    rewriter_.record_fusion(first_);
    return reshape(attention(with_heads(queries), keys, values, options), root_.shape());
  }

 private:
  static constexpr int terms_max = 9;

  bool is_private(Value x) const { return rewriter_.readers(x) == 1; }

  bool is_proved_later() const { return masks_ == nullptr; }

  /// Before any reshapes that keep the rows whole. A mask would have to be copied to follow them, so they
  /// count only if it is never computed.
  Value ungrouped(Value x) const {
    while (is_proved_later() && x.node().as<Reshape>() && is_private(x) && x.input(0).rank() > 0 &&
           x.input(0).size(-1) == x.size(-1))
      x = x.input(0);
    return x;
  }

  /// Takes a Dropout off the weights, into `dropout_`.
  Value undropped(Value weights) {
    if (!weights.node().as<kernels::Select>() || uniform_number(weights.input(2)) != 0 ||
        !is_private(weights))
      return weights;
    const Value is_kept = weights.input(0);
    if (!is(is_kept, BinaryFunction::less_equal)) return weights;
    const auto* random = is_kept.input(1).node().as<kernels::Random>();
    const std::optional<double> ratio = uniform_number(is_kept.input(0));
    const auto uncast = [&](Value x) {
      return x.node().as<kernels::Cast>() && is_private(x) ? x.input(0) : x;
    };
    const Value scaled = uncast(weights.input(1));
    const auto multiple = is_private(scaled) ? as_multiple(scaled) : std::nullopt;
    if (!random || !ratio || !multiple || uncast(multiple->first).type() != weights.type()) return weights;
    dropout_ = {*random, *ratio, multiple->second};
    return uncast(multiple->first);
  }

  std::optional<Value> softmax_behind(Value weights) const {
    if (!is_private(weights)) return std::nullopt;
    if (const std::optional<Value> guarded = guarded_softmax(weights))
      return rewriter_.readers(*guarded) == 3 && is_private(weights.input(0)) ? guarded : std::nullopt;
    const auto* softmax = weights.node().as<kernels::Softmax>();
    return softmax && !softmax->logarithm ? std::optional{weights} : std::nullopt;
  }

  std::optional<Scores> read_scores(Value x, int depth) const {
    x = ungrouped(x);
    if (depth < 0 || !is_private(x)) return std::nullopt;
    // Some models keep a hidden score from becoming minus infinity.
    if (is_proved_later() && is(x, BinaryFunction::maximum) &&
        uniform_number(x.input(1)).value_or(0) <= -kernels::hiding_gap)
      return read_scores(x.input(0), depth - 1);
    if (is_plain_product(x, is_proved_later())) return Scores{x};
    if (x.node().as<kernels::Cast>()) return read_widened_scores(x.input(0), depth - 1);
    if (const auto multiple = as_multiple(x)) {
      std::optional<Scores> scores = read_scores(multiple->first, depth - 1);
      if (!scores || std::ranges::any_of(scores->terms, &Scores::Term::fills_finitely)) return std::nullopt;
      scores->scale *= multiple->second;
      scores->soft_cap *= multiple->second;
      for (Scores::Term& term : scores->terms) term.factor *= multiple->second;
      return scores;
    }
    if (is(x, UnaryFunction::tanh)) {
      std::optional<Scores> scores = read_scores(x.input(0), depth - 1);
      if (!scores || !scores->terms.empty() || std::exchange(scores->soft_cap, 1) != 0) return std::nullopt;
      return scores;
    }
    const bool selects = x.node().as<kernels::Select>() != nullptr;
    if (!selects && !is(x, BinaryFunction::add)) return std::nullopt;
    for (const std::size_t side : {0, 1}) {
      const std::size_t first = selects ? 1 : 0;
      const Value other = x.input(first + 1 - side);
      const double filler = uniform_number(other).value_or(0);
      if (selects && !(filler <= -kernels::hiding_gap)) continue;
      std::optional<Scores> scores = read_scores(x.input(first + side), depth - 1);
      if (!scores) continue;
      scores->terms.push_back(
          selects ? Scores::Term{unbroadcast(x.input(0)), is_proved_later() ? -HUGE_VAL : filler, side == 0}
                  : Scores::Term{unbroadcast(other)});
      scores->terms.back().shape = x.shape();
      return scores;
    }
    return std::nullopt;
  }

  /// An operator of 16 bits scales its product in float32, as the kernel does.
  std::optional<Scores> read_widened_scores(Value wide, int depth) const {
    if (!is_half(root_.element()) || wide.element() != ElementType::float32) return std::nullopt;
    std::optional<Scores> scores = read_scores(wide, depth);
    const auto is_widened = [&](std::size_t side) {
      const Value factor = scores->product.input(side);
      return factor.node().as<kernels::Cast>() && factor.input(0).element() == root_.element();
    };
    return scores && scores->terms.empty() && is_widened(0) && is_widened(1) ? scores : std::nullopt;
  }

  /// As it was before any widening.
  Value factor_of(Value product, std::size_t side) const {
    return product.element() == root_.element() ? product.input(side) : product.input(side).input(0);
  }

  /// Takes the factors off `x`: constants into `scale`, and other lone numbers into `factors_`.
  Value unscaled(Value x, double& scale) {
    while (is_private(x)) {
      const Origin origin = x.node().origin;
      if (const auto multiple = as_multiple(x)) {
        x = multiple->first;
        scale *= multiple->second;
      } else if (is(x, BinaryFunction::multiply) && unbroadcast(x.input(1)).count() == 1) {
        factors_.push_back(unbroadcast(x.input(1)));
        x = x.input(0);
      } else {
        break;
      }
      first_ = std::min(first_, origin);
    }
    return x;
  }

  std::pair<Value, Value> keys_and_values(Value transposed_keys, double& scale) {
    transposed_keys = unscaled(transposed_keys, scale);
    Axes swap = all_axes(transposed_keys);
    std::swap(swap.back(), swap.end()[-2]);
    if (const auto* view = transposed_keys.node().as<Transpose>(); view && view->permutation == swap) {
      const Value all_keys = transposed_keys.input(0);
      const Value keys = without_repeated_heads(all_keys);
      const Value values = without_repeated_heads(root_.input(1));
      if (keys.index() != all_keys.index() && keys.size(1) == values.size(1)) {
        const auto once = [&](Value x) {
          return reshape(rewriter_.renewed(x), {x.size(0), x.size(1), x.size(-2), x.size(-1)});
        };
        return {once(keys), once(values)};
      }
    }
    return {with_heads(transpose(rewriter_.renewed(transposed_keys), swap)),
            with_heads(rewriter_.renewed(root_.input(1)))};
  }

  /// A stack of any rank as [batch, heads, rows, columns].
  static Value with_heads(Value x) {
    return reshape(x, {-1, x.rank() > 3 ? x.size(-3) : 1, x.size(-2), x.size(-1)});
  }

  /// The sum of the terms, in the builder that `place` finds values in.
  Value mask_of(const Scores& scores, const std::function<Value(Value)>& place) const {
    std::optional<Value> total;
    for (const auto& [old, factor, keeps, shape] : scores.terms) {
      Value term = place(old);
      if (keeps) {
        const Value open = scalar(term.builder(), root_.element(), 0);
        const Value filler = scalar_like(open, factor);
        term = *keeps ? select(term, open, filler) : select(term, filler, open);
      } else if (factor != 1) {
        term = term * factor;
      }
      if (shape != scores.product.shape()) term = reshape(broadcast_to(term, shape), scores.product.shape());
      accumulate(total, term);
    }
    return total.value();
  }

  std::optional<std::int64_t> diagonal_of(const Scores& scores) const {
    if (scores.terms.empty() || is_proved_later()) return std::nullopt;
    const Value mask = mask_of(scores, [&](Value old) { return Value{masks_->builder(), old.index()}; });
    return masks_->diagonal_of(mask, scores.product.size(-2), scores.product.size(-1));
  }

  Rewriter& rewriter_;
  MaskReader* masks_;
  Value root_;
  Origin first_;
  std::optional<kernels::Dropout> dropout_;
  std::vector<Value> factors_;  ///< Such as a scale that was stored as a weight.
};

}  // namespace

Graph fuse_attention(Graph graph, Masks masks) {
  const auto is_softmax = [](const Node& node) { return node.as<kernels::Softmax>() != nullptr; };
  if (std::ranges::none_of(graph.nodes, is_softmax)) return graph;
  const auto reader = masks == Masks::any ? std::make_unique<MaskReader>(graph) : nullptr;
  return Rewriter::apply(std::move(graph), [&](Rewriter& rewriter, Value old) {
    return is_plain_product(old, !reader) ? AttentionFuser{rewriter, reader.get(), old}.fuse() : std::nullopt;
  });
}

}  // namespace troupe::graph
