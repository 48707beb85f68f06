#include "graph/precision.h"

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "base/elements.h"
#include "base/errors.h"
#include "base/half.h"
#include "graph/inspect.h"
#include "graph/integer_products.h"
#include "graph/quantized.h"
#include "graph/simplify.h"

namespace troupe::graph {
namespace {

constexpr ElementType full_type = ElementType::float32;

/// The type of the factors of a product.
ElementType factor_type(Precision precision) {
  if (precision == Precision::bf16) return ElementType::bfloat16;
  return precision == Precision::fp16 ? ElementType::float16 : full_type;
}

bool is_retyped(ElementType element) { return element == full_type || is_half(element); }

/// Products, and the unpacking of their weights.
bool is_always_narrow(const Node& node) {
  return is_product(node) || node.as<kernels::Attention>() || node.as<kernels::Dequantize>();
}

/// Whether rounding its result is all that 16 bits cost it. Powers, exponentials and folds need the range or
/// the digits of float32.
bool tolerates_rounding(const Node& node) {
  using enum UnaryFunction;
  using enum BinaryFunction;
  if (const auto* unary = node.as<kernels::Unary>()) {
    constexpr std::array tolerant{negate, absolute, relu, logistic, UnaryFunction::tanh, gelu, gelu_tanh};
    return std::ranges::count(tolerant, unary->function) > 0;
  }
  if (const auto* binary = node.as<kernels::Binary>()) return binary->function != BinaryFunction::power;
  if (const auto* pool = node.as<kernels::Pool>()) return pool->kind != kernels::Pool::Kind::sum;
  return node.as<kernels::Select>() || node.as<kernels::Pad>() || node.as<kernels::Concat>() ||
         node.as<kernels::Gather>();
}

/// Marks the `seeds`' inputs, and those of each marked node that `passes_on`.
std::vector<bool> find_ancestors(const Graph& graph, bool (*seeds)(const Node&),
                                 bool (*passes_on)(const Node&)) {
  std::vector<bool> marked(graph.nodes.size());
  for (std::size_t index = graph.nodes.size(); index-- > 0;) {
    const Node& node = graph.nodes[index];
    if (!seeds(node) && !(marked[index] && passes_on(node))) continue;
    for (const NodeIndex input : node.inputs) marked[input] = true;
  }
  return marked;
}

/// An angle's error is absolute, and 16 bits are off by whole radians at 1,000. The lineage ends at integers
/// and conditions, which pass no small error on.
std::vector<bool> find_angles(const Graph& graph) {
  const auto is_periodic = [](const Node& node) {
    constexpr std::array periodic{UnaryFunction::sin, UnaryFunction::cos, UnaryFunction::tan};
    const auto* unary = node.as<kernels::Unary>();
    return unary && std::ranges::count(periodic, unary->function) > 0;
  };
  return find_ancestors(graph, is_periodic,
                        [](const Node& node) { return is_floating(node.type.element) || node.as<Opaque>(); });
}

/// What is on its way, through nothing but products and moves, to become integers, which 16 bits would round
/// or overflow.
std::vector<bool> find_future_integers(const Graph& graph) {
  const auto truncates = [](const Node& node) {
    return node.as<kernels::Cast>() && is_integer(node.type.element);
  };
  const auto passes_on = [](const Node& node) {
    return is_floating(node.type.element) && (node.is_view() || node.as<kernels::Concat>() ||
                                              node.as<kernels::Gather>() || node.as<kernels::MatMul>());
  };
  return find_ancestors(graph, truncates, passes_on);
}

/// What follows from integers, conditions and constants alone, such as counts and positions.
std::vector<bool> find_counts(const Graph& graph) {
  std::vector<bool> counts;
  counts.reserve(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    const bool brings_reals = node.as<Input>() || node.as<Parameter>() || node.as<Unpack>() ||
                              node.as<kernels::Dequantize>() || node.as<kernels::Random>();
    counts.push_back(
        !is_floating(node.type.element) ||
        (!brings_reals && std::ranges::all_of(node.inputs, [&](NodeIndex input) { return counts[input]; })));
  }
  return counts;
}

/// What its own operator goes on to compute with, such as Gemm's product before it is scaled.
std::vector<bool> find_partial_results(const Graph& graph) {
  std::vector<bool> is_partial(graph.nodes.size());
  for (std::size_t index = graph.nodes.size(); index-- > 0;) {
    const Node& node = graph.nodes[index];
    const bool computes =
        node.as<kernels::Unary>() || node.as<kernels::Binary>() || node.as<kernels::Reduce>();
    if (!computes && !(node.is_view() && is_partial[index])) continue;
    for (const NodeIndex input : node.inputs) {
      if (graph.nodes[input].origin == node.origin) is_partial[input] = true;
    }
  }
  return is_partial;
}

class Autocaster {
 public:
  Autocaster(Graph graph, ElementType narrow, const std::vector<bool>& trained)
      : old_(std::move(graph)),
        narrow_(narrow),
        trained_(trained),
        is_sensitive_(find_sensitive_nodes(old_)),
        may_overflow_(narrow == ElementType::float16 && trained.empty()
                          ? find_partial_results(old_)
                          : std::vector<bool>(old_.nodes.size())) {}

  Graph run() && {
    for (const Node& node : old_.nodes) {
      builder_.set_origin(node.origin);
      renewed_.push_back(retype(node));
    }
    std::vector<NodeIndex> outputs;
    for (const Output& output : old_.outputs) {
      const ElementType element = old_.nodes[output.node].type.element;
      outputs.push_back(trained_.empty() ? result_as(output.node, element) : renewed_[output.node].index());
    }
    std::vector<NodeIndex> statistics;
    for (const Assignment& statistic : old_.statistics) {
      const ElementType element = old_.nodes[statistic.node].type.element;
      statistics.push_back(result_as(statistic.node, is_retyped(element) ? full_type : element));
    }
    for (NodeIndex* reference : references(old_)) *reference = renewed_[*reference].index();
    for (std::size_t index = 0; index < outputs.size(); ++index) old_.outputs[index].node = outputs[index];
    for (std::size_t index = 0; index < statistics.size(); ++index)
      old_.statistics[index].node = statistics[index];
    old_.nodes = std::move(builder_).finish().nodes;
    return merge_repeats(std::move(old_));
  }

 private:
  NodeIndex result_as(NodeIndex old, ElementType element) {
    builder_.set_origin(old_.nodes[old].origin);
    return cast(renewed_[old], element).index();
  }

  Value retype(const Node& node) {
    const TensorType full{is_retyped(node.type.element) ? full_type : node.type.element, node.type.shape};
    if (const auto* input = node.as<Input>()) return builder_.input(input->name, node.type);
    if (const auto* literal = node.as<Literal>()) return builder_.literal(literal->tensor);
    if (const auto* parameter = node.as<Parameter>()) return builder_.parameter(parameter->index, full);

    std::vector<Value> inputs = transformed(node.inputs, [&](NodeIndex input) { return renewed_[input]; });
    if (node.is_view()) return builder_.add(node.operation, inputs, {inputs[0].element(), full.shape});
    if (node.as<kernels::Cast>()) {
      // A model's own narrowing is the precision's to decide, but its widening is meant.
      const bool narrows = is_half(node.type.element) && inputs[0].element() == narrow_;
      return narrows ? inputs[0] : cast(inputs[0], full.element);
    }
    if (node.as<kernels::Primitive>() && !node.as<kernels::Bitcast>())
      return retype_primitive(node, std::move(inputs));
    for (std::size_t position = 0; position < inputs.size(); ++position)
      inputs[position] = converted(inputs[position], old_.nodes[node.inputs[position]].type.element);
    return builder_.add(node.operation, inputs, node.type);
  }

  Value retype_primitive(const Node& node, std::vector<Value> inputs) {
    const std::size_t index = renewed_.size();
    if (is_sensitive_[index]) return compute_in(full_type, node, std::move(inputs));
    if (may_overflow_[index] && is_retyped(node.type.element)) {
      if (node.as<kernels::MatMul>()) return unrounded_product(node, std::move(inputs));
      if (node.as<kernels::Binary>()) return compute_in(full_type, node, std::move(inputs));
    }
    if (node.as<kernels::MatMul>() && inputs.size() > 2 && is_wide_sum(inputs[2])) {
      const Value product = compute_in(narrow_, node, {inputs[0], inputs[1]});
      return cast(product, full_type) + inputs[2];
    }
    // The table need not be held in float32 as well, but what is added to its rows starts a running sum.
    if (node.as<kernels::Gather>() && is_frozen_table(inputs[0]))
      return cast(compute_in(narrow_, node, std::move(inputs)), full_type);
    const bool is_narrow = is_always_narrow(node) || (tolerates_rounding(node) && are_narrow(inputs));
    return compute_in(is_narrow ? narrow_ : full_type, node, std::move(inputs));
  }

  Value compute_in(ElementType element, const Node& node, std::vector<Value> inputs) {
    // A mask's lowest number would round to minus infinity.
    for (Value& input : std::span{inputs}.first(node.as<kernels::Attention>() ? 3 : inputs.size())) {
      if (is_retyped(input.element())) input = converted(input, element);
    }
    return builder_.add(node.operation, inputs,
                        {is_retyped(node.type.element) ? element : node.type.element, node.type.shape});
  }

  /// It has no derivative, so training rounds such a product, as PyTorch's autocast does.
  Value unrounded_product(const Node& node, std::vector<Value> inputs) {
    for (std::size_t position = 0; position < inputs.size(); ++position)
      inputs[position] = converted(inputs[position], position < 2 ? narrow_ : full_type);
    return builder_.add(node.operation, inputs, {full_type, node.type.shape});
  }

  /// An addend that is no bias, such as a residual stream or a mask, must not be rounded with the product.
  bool is_wide_sum(Value addend) const {
    const Value source = viewed_by(addend);
    const bool is_bias = source.node().as<Parameter>() && source.count() <= addend.size(-1);
    return narrow_ != full_type && addend.element() == full_type && !is_bias;
  }

  bool is_frozen_table(Value x) const {
    const Value source = viewed_by(x);
    const auto* parameter = source.node().as<Parameter>();
    return parameter && source.rank() > 1 && source.element() == full_type &&
           (trained_.empty() || !trained_[parameter->index]);
  }

  /// Whether some are in 16 bits, and the others lose nothing there.
  bool are_narrow(const std::vector<Value>& inputs) const {
    const auto is_narrow = [&](Value x) { return x.element() == narrow_; };
    const auto is_exact = [&](Value x) {
      if (is_narrow(x) || !is_retyped(x.element())) return true;
      const std::optional<double> number = uniform_number(x);
      const auto single = static_cast<float>(number.value_or(0));
      return number == (narrow_ == ElementType::float16 ? from_float16(to_float16(single))
                                                        : from_bfloat16(to_bfloat16(single)));
    };
    return std::ranges::any_of(inputs, is_narrow) && std::ranges::all_of(inputs, is_exact);
  }

  /// Casts what `x` is a view of, so that strides survive. A computed value is narrowed where it is made,
  /// once for all its readers, and widened where it is read, so that it travels and waits in 16 bits.
  Value converted(Value x, ElementType element) {
    if (x.element() == element) return x;
    const Origin reader = builder_.origin();
    const bool is_computed = !viewed_by(x).node().inputs.empty();
    // A lineage needs its gradient, and so must not be bypassed.
    const bool passes_view = old_.keeps_lineages
                                 ? x.node().as<Broadcast>() != nullptr
                                 : x.node().is_view() && !(is_computed && x.node().as<Slice>());
    const Value source = passes_view ? converted(x.input(0), element) : x;
    if (is_computed && is_half(element)) builder_.set_origin(x.node().origin);
    const Value result =
        passes_view ? builder_.add(x.node().operation, {source}, {element, x.shape()}) : cast(x, element);
    builder_.set_origin(reader);
    return result;
  }

  Graph old_;
  ElementType narrow_;
  const std::vector<bool>& trained_;
  std::vector<bool> is_sensitive_;
  std::vector<bool> may_overflow_;  ///< Where its operator's result does not.
  Builder builder_;
  std::vector<Value> renewed_;
};

std::optional<Value> absorb_cast_of_weight(Rewriter& rewriter, Value old) {
  if (!old.node().as<kernels::Cast>()) return std::nullopt;
  const Value x = old.input(0);
  Builder& builder = rewriter.renewed(x).builder();
  if (const auto* parameter = x.node().as<Parameter>(); parameter && x.element() == full_type) {
    return is_half(old.element()) ? std::optional{builder.parameter(parameter->index, old.type())}
                                  : std::nullopt;
  }
  const std::optional<Value> product = sole_product(rewriter, x);
  if (!product || !is_half(x.element()) || old.element() != full_type) return std::nullopt;
  const Node& node = product->node();
  if (!node.backward || node.origin != old.node().origin) return std::nullopt;
  const TensorType type{full_type, product->shape()};
  return reshape(builder.add(node.operation, rewriter.renewed_inputs(*product), type), old.shape());
}

/// The half type that `x` was widened from by its own operator, before any views.
std::optional<ElementType> widened_from(Value x, Origin origin) {
  const Value source = viewed_by(x);
  const bool is_widened = source.node().as<kernels::Cast>() && source.node().origin == origin &&
                          source.element() == full_type && is_half(source.input(0).element());
  return is_widened ? std::optional{source.input(0).element()} : std::nullopt;
}

Value before_widening(Rewriter& rewriter, Value old) {
  if (!old.node().is_view()) return rewriter.renewed(old.input(0));
  const Value x = before_widening(rewriter, old.input(0));
  return x.builder().add(old.node().operation, {x}, {x.element(), old.shape()});
}

/// The kernels sum in float32 anyway, and can give those sums.
std::optional<Value> absorb_widened_factors(Rewriter& rewriter, Value old) {
  const Node& node = old.node();
  if (!node.as<kernels::MatMul>() || node.backward) return std::nullopt;
  const std::optional<ElementType> element = widened_from(old.input(0), node.origin);
  if (!element || element != widened_from(old.input(1), node.origin)) return std::nullopt;
  std::vector inputs{before_widening(rewriter, old.input(0)), before_widening(rewriter, old.input(1))};
  if (node.inputs.size() > 2) inputs.push_back(rewriter.renewed(old.input(2)));
  return inputs[0].builder().add(node.operation, inputs, old.type());
}

}  // namespace

std::vector<bool> find_sensitive_nodes(const Graph& graph) {
  std::vector<bool> is_sensitive = find_angles(graph);
  const std::vector<bool> future_integers = find_future_integers(graph);
  const std::vector<bool> counts = find_counts(graph);
  for (std::size_t index = 0; index < is_sensitive.size(); ++index) {
    const Node& node = graph.nodes[index];
    // Anything else is rounded only if its inputs already are.
    const bool rounds_inputs = is_always_narrow(node) || node.as<kernels::Gather>();
    if (rounds_inputs && (future_integers[index] || counts[index])) is_sensitive[index] = true;
  }
  return is_sensitive;
}

Precision training_precision(const Graph& graph, Precision asked) {
  const auto is_narrow = [](const Node& node) {
    return node.type.element == ElementType::float16 || (node.as<Parameter>() && is_half(node.type.element));
  };
  return asked == Precision::model && std::ranges::any_of(graph.nodes, is_narrow) ? Precision::bf16 : asked;
}

Graph autocast(Graph graph, Precision precision, const std::vector<bool>& trained) {
  if (precision == Precision::model) return graph;
  return Autocaster{std::move(graph), factor_type(precision), trained}.run();
}

Graph absorb_rounding(Graph graph, Precision precision) {
  if (is_half(factor_type(precision))) return Rewriter::apply(std::move(graph), absorb_cast_of_weight);
  const bool has_halves =
      std::ranges::any_of(graph.nodes, [](const Node& node) { return is_half(node.type.element); });
  return has_halves ? Rewriter::apply(std::move(graph), absorb_widened_factors) : std::move(graph);
}

Graph complete_for_inference(Graph fused, Precision precision) {
  Graph rounded = absorb_rounding(autocast(std::move(fused), precision), precision);
  return dequantize_at_readers(
      multiply_packed(multiply_integers(std::move(rounded)), precision == Precision::model));
}

}  // namespace troupe::graph
