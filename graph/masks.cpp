#include "graph/masks.h"

#include <algorithm>

#include "graph/inspect.h"
#include "graph/rewrite.h"
#include "graph/row_digit.h"
#include "kernels/attention.h"

namespace troupe::graph {
namespace {

/// A mask of 2,048 positions. A larger one stays a value, by which kernels skip blocks as they run.
constexpr std::int64_t mask_elements_max = 1 << 22;
constexpr int mask_depth_max = 12;

Value without_repeats(Value constant) {
  for (std::int64_t axis = 0; axis < constant.rank(); ++axis) {
    const std::int64_t size = constant.size(axis);
    if (size > 1 && rows_are_equal(constant, dense_strides(constant.shape())[axis], size))
      constant = slice(constant, axis, 0, 1);
  }
  return constant;
}

}  // namespace

MaskReader::MaskReader(const Graph& graph) : builder_(graph), first_equivalents_(first_equivalents(graph)) {}

std::optional<std::int64_t> MaskReader::diagonal_of(Value mask, std::int64_t queries, std::int64_t keys) {
  const std::optional<Value> small =
      builder_.is_constant(mask) ? compact(mask, mask_depth_max) : std::nullopt;
  if (!small) return std::nullopt;
  const auto [entry, is_new] = diagonals_.try_emplace({small->index(), queries, keys});
  if (is_new) entry->second = read_diagonal(*small, queries, keys);
  return entry->second;
}

std::optional<std::int64_t> MaskReader::read_diagonal(Value small, std::int64_t queries, std::int64_t keys) {
  const std::int64_t columns = small.rank() > 0 ? small.size(-1) : 1;
  const std::int64_t rows = small.rank() > 1 ? small.size(-2) : 1;
  if (small.count() != rows * columns) return std::nullopt;

  const Tensor tensor = builder_.evaluate(cast(small, ElementType::float32));
  const std::span<const float> terms = tensor.values<float>();
  const auto is_open = [](float term) { return term == 0; };
  if (std::ranges::all_of(terms, is_open)) return keys - 1;
  const std::int64_t diagonal = std::ranges::find_if_not(terms, is_open) - terms.begin() - 1;
  if (diagonal < 0 || rows != queries || columns != keys) return std::nullopt;
  for (std::int64_t query = 0; query < queries; ++query) {
    for (std::int64_t key = 0; key < keys; ++key) {
      const float term = terms[query * keys + key];
      if (!(key <= query + diagonal ? is_open(term) : term <= -kernels::hiding_gap)) return std::nullopt;
    }
  }
  return diagonal;
}

std::optional<Value> MaskReader::compact(Value x, int depth) {
  // Every layer may spell the mask anew.
  if (x.index() < std::ssize(first_equivalents_)) x = {builder_, first_equivalents_[x.index()]};
  if (const auto known = compacted_.find(x.index()); known != compacted_.end()) return known->second;
  std::optional<Value> small = depth > 0 ? compact_operands(x, depth - 1) : x;
  small =
      small && small->count() <= mask_elements_max ? std::optional{without_repeats(*small)} : std::nullopt;
  return compacted_.emplace(x.index(), small).first->second;
}

std::optional<Value> MaskReader::compact_operands(Value x, int depth) {
  const Node& node = x.node();
  if (node.as<Broadcast>()) return compact(x.input(0), depth);
  if (!node.as<kernels::Binary>() && !node.as<kernels::Select>() && !node.as<kernels::Cast>()) return x;
  std::vector<Value> operands;
  Shape shape;
  for (const Value input : inputs_of(x)) {
    const std::optional<Value> operand = compact(input, depth);
    if (!operand) return std::nullopt;
    shape = broadcast_shapes(shape, operand->shape());
    operands.push_back(*operand);
  }
  for (Value& operand : operands) operand = broadcast_to(operand, shape);
  return builder_.add(node.operation, operands, {x.element(), shape});
}

}  // namespace troupe::graph
