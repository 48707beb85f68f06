#include "graph/loss_terms.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/elements.h"
#include "graph/inspect.h"

namespace troupe::graph {
namespace {

/// What the host may read of a frozen weight at each step, such as the weights of classes.
constexpr std::int64_t loss_parameter_elements_max = 1 << 20;

class LossSeparator {
 public:
  LossSeparator(Graph graph, const RowAnalysis& analysis, std::span<const std::string> split_inputs,
                std::int64_t rows, const std::vector<bool>& changed)
      : builder_(std::move(graph)), analysis_(analysis), rows_(rows) {
    for (NodeIndex index = 0; index < builder_.node_count(); ++index) {
      const Node& node = builder_.node(index);
      const auto* input = node.as<Input>();
      const auto is_known = [&](NodeIndex source) { return is_known_[source]; };
      has_rows_.push_back(input ? std::ranges::count(split_inputs, input->name) > 0
                                : reads_any(node, has_rows_));
      is_known_.push_back(suits_host(node, changed) && std::ranges::all_of(node.inputs, is_known));
    }
  }

  LossTerms run() && {
    const Value loss{builder_, builder_.graph().outputs.front().node};
    const std::int64_t count = std::max<std::int64_t>(loss.count(), 1);
    pass(loss, {real(1.0 / static_cast<double>(count)), loss.rank() > 0 && count % rows_ == 0});
    LossTerms found;
    std::vector<Output> weights;
    // From the last node back, so that each has its whole weight by its turn.
    // NOLINTNEXTLINE(modernize-loop-convert): it grows.
    for (auto next = open_.rbegin(); next != open_.rend(); ++next) {
      const Value x{builder_, next->first};
      if (is_known_[x.index()]) {
        const Value part = number(sum(cast(x, ElementType::float64), all_axes(x))) * next->second.factor;
        is_additive_ &= !has_rows_[x.index()];
        accumulate(constant_, part);
      } else if (!pass_on(x, next->second)) {
        found.terms.push_back({x.index(), has_rows_[x.index()], next->second.is_mean});
        weights.push_back({{}, next->second.factor.index()});
      }
    }
    found.has_additive_divisors = is_additive_;
    found.has_constant = constant_.has_value();
    if (constant_) weights.push_back({{}, constant_->index()});
    found.weights = prune({.nodes = std::move(builder_).finish().nodes, .outputs = std::move(weights)});
    return found;
  }

 private:
  /// What the sum of a value counts for in the loss.
  struct Weight {
    Value factor;
    bool is_mean = false;

    Weight times(Value other) const { return {factor * other, is_mean}; }
  };

  static bool suits_host(const Node& node, const std::vector<bool>& changed) {
    if (const auto* parameter = node.as<Parameter>())
      return !changed[parameter->index] && element_count(node.type.shape) <= loss_parameter_elements_max;
    return !node.as<Opaque>() && !node.as<kernels::Random>() && !is_product(node) &&
           !node.as<kernels::Attention>();
  }

  Value real(double value) { return scalar(builder_, ElementType::float64, value); }
  static Value number(Value x) { return cast(reshape(x, {}), ElementType::float64); }

  /// The one number that `x` repeats, if the data decides it.
  std::optional<Value> known_number(Value x, bool divides = false) {
    x = unbroadcast(x);
    if (x.count() != 1 || !is_known_[x.index()]) return std::nullopt;
    is_additive_ &= !has_rows_[x.index()] || (divides && is_plain_sum(x));
    return number(x);
  }

  bool is_plain_sum(Value x) const {
    x = rearranged_by(x);
    const auto* reduce = x.node().as<kernels::Reduce>();
    return reduce ? reduce->reduction == Reduction::sum : rows_ == 1 && !x.node().as<kernels::Binary>();
  }

  bool pass(Value x, const Weight& weight) {
    const auto [place, is_new] = open_.try_emplace(x.index(), weight);
    if (!is_new)
      place->second = {place->second.factor + weight.factor, place->second.is_mean || weight.is_mean};
    return true;
  }

  /// Hands the weight of `x` to its inputs, if it is linear in them and that brings the rows nearer.
  bool pass_on(Value x, const Weight& weight) {
    const Node& node = x.node();
    if (!has_rows_[x.index()] || node.inputs.empty()) return false;
    if (node.as<Reshape>() || node.as<Transpose>()) return pass(x.input(0), weight);
    if (pass_through_scaling(x, weight)) return true;
    const bool mixes_rows = rows_ > 1 ? analysis_.values[x.index()].obstacle.has_value() : x.count() == 1;
    if (!mixes_rows) return false;

    const Value first = x.input(0);
    const auto* reduce = node.as<kernels::Reduce>();
    if (reduce && reduce->reduction == Reduction::sum) return pass(first, weight);
    if (node.as<kernels::Cast>() && is_floating(first.element())) return pass(first, weight);
    if (node.as<Broadcast>())
      return pass(first,
                  weight.times(real(static_cast<double>(x.count()) / static_cast<double>(first.count()))));
    if (is(x, UnaryFunction::negate)) return pass(first, weight.times(real(-1)));
    if (is(x, BinaryFunction::subtract))
      return pass(first, weight) && pass(x.input(1), weight.times(real(-1)));
    if (is(x, BinaryFunction::add) || node.as<kernels::Concat>())
      return std::ranges::all_of(node.inputs, [&](NodeIndex part) { return pass({builder_, part}, weight); });
    const std::optional<Value> chosen = node.as<kernels::Select>() ? known_number(first) : std::nullopt;
    return chosen && pass(x.input(1), weight.times(*chosen)) && pass(x.input(2), weight.times(1 - *chosen));
  }

  bool pass_through_scaling(Value x, const Weight& weight) {
    if (is(x, BinaryFunction::multiply)) {
      if (const auto factor = known_number(x.input(1))) return pass(x.input(0), weight.times(*factor));
      if (const auto factor = known_number(x.input(0))) return pass(x.input(1), weight.times(*factor));
    }
    const std::optional<Value> divisor =
        is(x, BinaryFunction::divide) ? known_number(x.input(1), true) : std::nullopt;
    if (!divisor) return false;
    const std::optional<double> fixed = uniform_number(*divisor);
    const bool counts_rows = fixed ? std::fmod(*fixed, rows_) == 0 : has_rows_[x.input(1).index()];
    const Value factor = select(equal(*divisor, 0), real(0), weight.factor / *divisor);
    return pass(x.input(0), {factor, weight.is_mean || counts_rows});
  }

  Builder builder_;
  const RowAnalysis& analysis_;
  std::int64_t rows_;
  std::vector<bool> has_rows_;  ///< By node: whether it depends on a split input.
  std::vector<bool> is_known_;  ///< By node: whether the host can compute it before a step.
  std::map<NodeIndex, Weight> open_;
  std::optional<Value> constant_;
  bool is_additive_ = true;
};

}  // namespace

LossTerms find_loss_terms(Graph graph, const RowAnalysis& analysis, std::span<const std::string> split_inputs,
                          std::int64_t rows, const std::vector<bool>& changed) {
  return LossSeparator{std::move(graph), analysis, split_inputs, rows, changed}.run();
}

std::vector<double> evaluate_weights(Graph weights, const Builder::Contents& contents) {
  for (Node& node : weights.nodes) {
    if (node.as<Input>() || node.as<Parameter>()) node.operation = Literal{contents(node)};
  }
  Builder builder{std::move(weights)};
  std::vector<double> numbers;
  for (const Output& output : builder.graph().outputs)
    numbers.push_back(builder.evaluate({builder, output.node}).values<double>()[0]);
  return numbers;
}

}  // namespace troupe::graph
