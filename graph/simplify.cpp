#include "graph/simplify.h"

#include <algorithm>
#include <span>

#include "base/elements.h"
#include "graph/inspect.h"

namespace troupe::graph {
namespace {

/// Enough for the reshape, transpose and reshape with which exporters swap two axes, twice over.
constexpr std::size_t view_chain_max = 6;

std::optional<Value> simpler_binary(Rewriter& rewriter, Value old, BinaryFunction function) {
  using enum BinaryFunction;
  const bool conjunction = function == bit_and && old.element() == ElementType::boolean;
  const bool commutes = function == add || function == multiply || function == bit_or || conjunction;
  if (!commutes && function != subtract && function != divide && function != power) return std::nullopt;

  const double neutral = function == add || function == subtract || function == bit_or ? 0 : 1;
  const Value left = rewriter.renewed(old.input(0));
  const Value right = rewriter.renewed(old.input(1));
  const std::optional<double> number = uniform_number(right);
  if (number == neutral) return left;
  if (function == power && number == 2) return left * left;
  if (commutes && uniform_number(left) == neutral) return right;
  return std::nullopt;
}

std::optional<Value> simpler_cast(Rewriter& rewriter, Value old) {
  const Value x = old.input(0);
  if (x.element() == old.element()) return rewriter.renewed(x);
  const bool there_and_back = x.node().as<kernels::Cast>() && x.input(0).element() == old.element();
  const bool widened = is_floating(old.element()) && is_floating(x.element()) &&
                       byte_width(x.element()) > byte_width(old.element());
  if (there_and_back && widened) return rewriter.renewed(x.input(0));
  return std::nullopt;
}

std::optional<Value> simpler_select(Rewriter& rewriter, Value old) {
  const Value condition = old.input(0);
  const bool negated = is(condition, BinaryFunction::equal) && rewriter.readers(condition) == 1 &&
                       condition.input(0).element() == ElementType::boolean &&
                       uniform_number(condition.input(1)) == 0;
  if (!negated) return std::nullopt;
  return select(rewriter.renewed(condition.input(0)), rewriter.renewed(old.input(2)),
                rewriter.renewed(old.input(1)));
}

/// The one reshape or transpose of `source` that does what `views` do, which are listed from last to first.
std::optional<Value> single_view(Value source, std::span<const Value> views) {
  std::optional<Layout> layout = Layout::dense(source.type());
  for (auto view = views.rbegin(); layout && view != views.rend(); ++view) {
    layout = view_layout(view->node(), *layout);
  }
  if (!layout) return std::nullopt;
  const Shape& shape = layout->operand.shape;
  const Strides& strides = layout->operand.strides;
  if (is_dense(shape, strides)) return reshape(source, shape);
  if (std::ssize(shape) != source.rank()) return std::nullopt;

  const Strides source_strides = dense_strides(source.shape());
  Axes unused = all_axes(source);
  Axes permutation;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const auto match = std::ranges::find_if(unused, [&](std::int64_t from) {
      return source.size(from) == shape[axis] && (shape[axis] == 1 || source_strides[from] == strides[axis]);
    });
    if (match == unused.end()) return std::nullopt;
    permutation.push_back(*match);
    unused.erase(match);
  }
  return transpose(source, std::move(permutation));
}

std::optional<Value> simpler_view(Rewriter& rewriter, Value old) {
  const auto rearranges = [](Value x) { return x.node().as<Reshape>() || x.node().as<Transpose>(); };
  if (!rearranges(old)) return std::nullopt;
  std::vector views{old};
  for (Value x = old.input(0); rearranges(x) && rewriter.readers(x) == 1 && views.size() < view_chain_max;
       x = x.input(0)) {
    views.push_back(x);
  }
  for (; !views.empty(); views.pop_back()) {
    if (const auto view = single_view(rewriter.renewed(views.back().input(0)), views)) return view;
  }
  return std::nullopt;
}

bool is_sole_normalize_gradient(const Rewriter& rewriter, Value x) {
  return x.node().as<kernels::NormalizeGradient>() && x.node().inputs.size() == 3 && rewriter.readers(x) == 1;
}

/// Whether `product` may move to the origin of `sum`. No cut can then fall between them, which costs nothing
/// unless other heavy work lies there. The backward pass must not take cuts away at all.
bool may_move(Value product, Value sum) {
  if (product.node().backward != sum.node().backward) return false;
  if (product.node().origin == sum.node().origin) return true;
  if (sum.node().backward) return false;
  for (NodeIndex index = product.index() + 1; index < sum.index(); ++index) {
    const Node& between = sum.builder().node(index);
    if (is_product(between)) return false;
  }
  return true;
}

}  // namespace

std::optional<Value> simplify(Rewriter& rewriter, Value old) {
  if (const auto* binary = old.node().as<kernels::Binary>()) {
    return simpler_binary(rewriter, old, binary->function);
  }
  if (old.node().as<kernels::Cast>()) return simpler_cast(rewriter, old);
  if (old.node().as<kernels::Select>()) return simpler_select(rewriter, old);
  return simpler_view(rewriter, old);
}

std::optional<Value> sole_product(const Rewriter& rewriter, Value x) {
  while (rewriter.readers(x) == 1 && x.node().as<Reshape>()) x = x.input(0);
  const bool suits =
      rewriter.readers(x) == 1 && x.node().as<kernels::MatMul>() && x.node().inputs.size() == 2;
  return suits ? std::optional{x} : std::nullopt;
}

std::optional<Value> absorb_addend(Rewriter& rewriter, Value old) {
  if (!is(old, BinaryFunction::add)) return std::nullopt;
  for (const std::size_t side : {1, 0}) {
    // What a residual connection brings joins the gradient of the normalisation beside it.
    if (const Value term = old.input(side);
        is_sole_normalize_gradient(rewriter, term) && may_move(term, old)) {
      std::vector<Value> inputs = rewriter.renewed_inputs(term);
      inputs.push_back(rewriter.renewed(old.input(1 - side)));
      return inputs[0].builder().add(term.node().operation, inputs, old.type());
    }
    const std::optional<Value> product = sole_product(rewriter, old.input(side));
    if (!product || !may_move(*product, old)) continue;
    rewriter.record_fusion(product->node().origin);
    const Value addend = reshape(rewriter.renewed(old.input(1 - side)), product->shape());
    return reshape(matmul(rewriter.renewed(product->input(0)), rewriter.renewed(product->input(1)), addend),
                   old.shape());
  }
  return std::nullopt;
}

}  // namespace troupe::graph
