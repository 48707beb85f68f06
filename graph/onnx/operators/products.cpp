// Matrix products, Einstein sums and determinants.

#include <algorithm>
#include <cctype>
#include <cmath>

#include "base/elements.h"
#include "base/text.h"
#include "graph/onnx/operators.h"
#include "graph/onnx/operators/integers.h"

namespace troupe::graph::importer {
namespace {

Results matrix_product(const Call& call) { return matmul(call[0], call[1]); }

Results scaled_product(const Call& call) {
  require_rank(call[1], 2, 2);
  const auto turned = [&](Value x, std::string_view flag) {
    return call.flag(flag) && x.rank() > 1 ? swap_axes(x, -1, -2) : x;
  };
  const Value left = turned(call[0], "transA");
  const Value right = turned(call[1], "transB");
  const double alpha = call.real("alpha", 1);
  const double beta = call.real("beta", 1);
  std::optional<Value> addend = beta == 0 ? std::nullopt : call.optional(2);
  if (!is_floating(left.element()) && (alpha != std::trunc(alpha) || (addend && beta != std::trunc(beta)))) {
    const auto real = [](Value x) { return cast(x, ElementType::float64); };
    const Value product = matmul(real(left), real(right)) * alpha;
    return saturate(addend ? product + broadcast_to(real(*addend) * beta, product.shape()) : product,
                    left.element());
  }
  if (addend && beta != 1) addend = *addend * beta;
  if (alpha == 1) return matmul(left, right, addend);
  const Value product = matmul(left, right) * alpha;
  return addend ? product + broadcast_to(*addend, product.shape()) : product;
}

Results gemm(const Call& call) {
  const double beta = call.optional(2) ? call.real("beta", 1) : 0;
  const bool is_one_kernel = call.real("alpha", 1) == 1 && (beta == 0 || beta == 1);
  return is_one_kernel ? scaled_product(call) : in_float32<scaled_product>(call);
}

/// A tensor with a letter for each axis.
struct Term {
  Value value;
  std::string labels;
};

bool mentions(std::string_view labels, char label) { return labels.find(label) != std::string_view::npos; }

/// The labels for the last `count` axes that an ellipsis stands for. They sort before the letters.
std::string ellipsis_labels(std::int64_t count) {
  std::string labels;
  for (std::int64_t axis = rank_max - count; axis < rank_max; ++axis) labels += static_cast<char>('0' + axis);
  return labels;
}

std::string expand_ellipsis(std::string_view written, std::int64_t ellipsis_rank) {
  std::string letters{written};
  const std::size_t dots = letters.find("...");
  if (dots != std::string::npos) letters.erase(dots, 3);
  if (!std::ranges::all_of(letters, [](unsigned char letter) { return std::isalpha(letter) != 0; })) {
    refuse("{} is not a term of an equation", quote(written));
  }
  return dots == std::string::npos ? letters : letters.insert(dots, ellipsis_labels(ellipsis_rank));
}

Term take_diagonals(Term term) {
  for (std::size_t second = term.labels.size(); second-- > 0;) {
    const std::size_t first = term.labels.find(term.labels[second]);
    if (first == second) continue;
    const Value x = term.value;
    if (x.shape()[first] != x.shape()[second]) refuse("{} has no diagonal there", to_string(x.shape()));
    const Value positions = along(iota(x.builder(), x.shape()[first]), first, x.rank());
    term.value = squeeze(gather_elements(x, positions, second), second);
    term.labels.erase(second, 1);
  }
  return term;
}

/// Sums over the axes that `labels` lacks, and puts the others in its order, with size 1 for those it adds.
Value arrange(const Term& term, std::string_view labels) {
  Axes order;
  Shape shape;
  for (const char label : labels) {
    const bool present = mentions(term.labels, label);
    if (present) order.push_back(term.labels.find(label));
    shape.push_back(present ? term.value.size(order.back()) : 1);
  }
  Axes summed;
  for (const std::int64_t axis : all_axes(term.value)) {
    if (!mentions(labels, term.labels[axis])) summed.push_back(axis);
  }
  return reshape(transpose(summed.empty() ? term.value : sum(term.value, summed), joined(order, summed)),
                 shape);
}

/// One matrix product, which sums over the shared labels that are not `wanted` later.
Term contract(const Term& left, const Term& right, std::string_view wanted) {
  std::string batch;
  std::string rows;
  std::string inner;
  std::string columns;
  for (const char label : left.labels) {
    if (mentions(right.labels, label)) {
      (mentions(wanted, label) ? batch : inner) += label;
    } else if (mentions(wanted, label)) {
      rows += label;
    }
  }
  for (const char label : right.labels) {
    if (!mentions(left.labels, label) && mentions(wanted, label)) columns += label;
  }

  const Value a = arrange(left, batch + rows + inner);
  const Value b = arrange(right, batch + inner + columns);
  const std::int64_t stack = std::ssize(batch);
  const Shape row_shape = sizes(a, stack, stack + std::ssize(rows));
  const Shape column_shape = sizes(b, stack + std::ssize(inner), b.rank());
  const Shape inner_shape = broadcast_shapes(sizes(a, stack + std::ssize(rows), a.rank()),
                                             sizes(b, stack, stack + std::ssize(inner)));
  const auto as_matrices = [&](Value x, const Shape& down, const Shape& across) {
    const Shape outer = sizes(x, 0, stack);
    return reshape(broadcast_to(x, joined(joined(outer, down), across)),
                   joined(outer, {element_count(down), element_count(across)}));
  };
  const Value product =
      matmul(as_matrices(a, row_shape, inner_shape), as_matrices(b, inner_shape, column_shape));
  return {reshape(product, joined(joined(sizes(product, 0, stack), row_shape), column_shape)),
          batch + rows + columns};
}

/// With no arrow, the output has the ellipsis and then the letters that appear once, in order.
std::string implicit_output(std::string letters) {
  std::ranges::sort(letters);
  std::string once = "...";
  for (const char letter : letters) {
    if (letter != '.' && letter != ',' && std::ranges::count(letters, letter) == 1) once += letter;
  }
  return once;
}

/// Whether it takes more than one sum or matrix product.
bool has_partial_results(const std::vector<Term>& terms, const std::string& output) {
  const auto is_summed_alone = [&](std::size_t side) {
    return terms[side].labels.find_first_not_of(terms[1 - side].labels + output) != std::string::npos;
  };
  return terms.size() > 2 || (terms.size() == 2 && (is_summed_alone(0) || is_summed_alone(1)));
}

Results einsum(const Call& call) {
  std::string equation = call.text("equation", "");
  std::erase(equation, ' ');
  const std::size_t arrow = equation.find("->");
  const std::string given = equation.substr(0, arrow);
  std::vector<Term> terms;
  std::int64_t ellipsis_rank = 0;
  for (const std::string_view written : split(given, ',')) {
    const Value x = call[terms.size()];
    const std::int64_t unnamed =
        std::max<std::int64_t>(x.rank() - std::ssize(expand_ellipsis(written, 0)), 0);
    const std::string labels = expand_ellipsis(written, unnamed);
    if (std::ssize(labels) != x.rank()) refuse("{} does not suit {}", quote(written), to_string(x.shape()));
    terms.push_back(take_diagonals({x, labels}));
    ellipsis_rank = std::max(ellipsis_rank, unnamed);
  }
  require_count("equation", terms.size(), call.inputs.size());
  const std::string output = expand_ellipsis(
      arrow == std::string::npos ? implicit_output(given) : equation.substr(arrow + 2), ellipsis_rank);

  if (has_partial_results(terms, output)) {
    for (Term& term : terms) term.value = widen(term.value);
  }
  Term result = terms.front();
  for (std::size_t next = 1; next < terms.size(); ++next) {
    std::string wanted = output;
    for (std::size_t later = next + 1; later < terms.size(); ++later) wanted += terms[later].labels;
    result = contract(result, terms[next], wanted);
  }
  if (output.find_first_not_of(result.labels) != std::string::npos) {
    refuse("the output of {} has a letter that no input has", quote(equation));
  }
  return cast(arrange(result, output), call[0].element());
}

/// By Gaussian elimination, with the largest entry of each column as its pivot.
Results determinant(const Call& call) {
  constexpr std::int64_t size_max = 1024;
  Value rest = cast(call[0], ElementType::float64);
  require_rank(rest, 2, rank_max);
  if (rest.size(-1) != rest.size(-2) || rest.size(-1) > size_max)
    refuse("expected square matrices of at most {} rows, got {}", size_max, to_string(rest.shape()));
  const Shape stack = sizes(rest, 0, rest.rank() - 2);
  Value product = full(call.builder, {rest.element(), joined(stack, {1, 1})}, 1);
  for (std::int64_t left = rest.size(-1); left-- > 0;) {
    const Value chosen = arg_reduce(Reduction::maximum, abs(slice(rest, -1, 0, 1)), -2);
    const Value top = gather_elements(rest, chosen, -2);
    const Value pivot = slice(top, -1, 0, 1);
    product = product * select(equal(chosen, 0), pivot, -pivot);
    const Value is_swapped = equal(unsqueeze(iota(call.builder, left) + 1, 1), chosen);
    const Value below = select(is_swapped, slice(rest, -2, 0, 1), slice(rest, -2, 1, left));
    const Value factors = slice(below, -1, 0, 1) / select(equal(pivot, 0), scalar_like(pivot, 1), pivot);
    rest = slice(below - factors * top, -1, 1, left);
  }
  return cast(reshape(product, stack), call[0].element());
}

constexpr Operator product_table[] = {
    {"Det", determinant},
    {"Einsum", einsum, "equation"},
    {"Gemm", gemm, "alpha beta transA transB"},
    {"MatMul", matrix_product},
};

}  // namespace

std::span<const Operator> product_operators() { return product_table; }

}  // namespace troupe::graph::importer
