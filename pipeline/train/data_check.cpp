#include "pipeline/train/data_check.h"

#include <fmt/ranges.h>

#include <cstring>

#include "base/elements.h"
#include "base/errors.h"

namespace troupe::pipeline {
namespace {

struct BadFloat {
  std::size_t offset = 0;  ///< In bytes.
  bool is_nan = false;
};

/// Without their signs, the bits of floats are in the order of their sizes, and those of NaNs lie beyond
/// infinity's.
template <class Bits>
std::optional<BadFloat> find_bad_bits(std::span<const std::byte> bytes, Bits infinity, bool must_be_finite) {
  const auto size_at = [&](std::size_t index) {
    Bits bits = 0;
    std::memcpy(&bits, &bytes[index * sizeof bits], sizeof bits);
    return static_cast<Bits>(bits & std::numeric_limits<Bits>::max());
  };
  const Bits limit = must_be_finite ? infinity - 1 : infinity;
  const std::size_t count = bytes.size() / sizeof(Bits);
  // A block of a fixed length with no exit is vectorised.
  constexpr std::size_t block = 256;
  const auto is_good_block = [&](std::size_t first) {
    Bits signs = 0;
#pragma GCC unroll 8
    for (std::size_t i = 0; i < block; ++i) signs |= static_cast<Bits>(limit - size_at(first + i));
    return signs >= 0;
  };
  std::size_t index = 0;
  while (index + block <= count && is_good_block(index)) index += block;
  while (index < count && size_at(index) <= limit) ++index;
  if (index == count) return std::nullopt;
  return BadFloat{index * sizeof(Bits), size_at(index) > infinity};
}

std::optional<BadFloat> find_bad_float(std::span<const std::byte> bytes, ElementType element,
                                       bool must_be_finite) {
  switch (element) {
    case ElementType::float16: return find_bad_bits<std::int16_t>(bytes, 0x7c00, must_be_finite);
    case ElementType::bfloat16: return find_bad_bits<std::int16_t>(bytes, 0x7f80, must_be_finite);
    case ElementType::float32: return find_bad_bits<std::int32_t>(bytes, 0x7f800000, must_be_finite);
    default: return find_bad_bits<std::int64_t>(bytes, 0x7ff0000000000000, must_be_finite);
  }
}

/// By node: whether its values go unchanged into a product or a normalisation, where an infinity makes NaNs.
std::vector<bool> enters_arithmetic(const graph::Graph& graph) {
  std::vector<bool> enters(graph.nodes.size());
  for (std::size_t index = graph.nodes.size(); index-- > 0;) {
    const graph::Node& node = graph.nodes[index];
    if (node.as<kernels::MatMul>() || node.as<kernels::Convolution>())
      enters[node.inputs[0]] = enters[node.inputs[1]] = true;
    const bool copies = (node.is_view() && !node.as<graph::Slice>()) || node.as<kernels::Cast>();
    if (node.as<kernels::Normalize>() || (copies && enters[index] && is_floating(node.type.element)))
      enters[node.inputs[0]] = true;
  }
  return enters;
}

}  // namespace

DataCheck::DataCheck(const Objective& objective, const Examples& examples, std::int64_t rows, bool evaluating)
    : DataCheck(objective.loss_graph(examples, examples.batch.fixed_rows.value_or(rows), evaluating),
                objective, examples, examples.batch.fixed_rows.value_or(rows)) {}

DataCheck::DataCheck(const graph::Graph& graph, const Objective& objective, const Examples& examples,
                     std::int64_t rows)
    : rows_(rows), indices_(graph, objective, examples) {
  const std::vector<bool> enters = enters_arithmetic(graph);
  for (std::size_t index = 0; index < graph.nodes.size(); ++index) {
    const auto* input = graph.nodes[index].as<graph::Input>();
    if (input && examples.tensors.contains(input->name) && is_floating(graph.nodes[index].type.element))
      must_be_finite_[input->name] = enters[index] || input->name == graph::labels_input;
  }
}

void DataCheck::check(const Examples& examples, std::int64_t first, std::int64_t count,
                      const RowNumber& number, Rows rows) const {
  check_floats(examples, first, count, number, rows);
  for (std::int64_t row = first; row + rows_ <= first + count; row += rows_)
    check_indices(examples, row, number);
}

void DataCheck::check_floats(const Examples& examples, std::int64_t first, std::int64_t count,
                             const RowNumber& number, Rows rows) const {
  constexpr std::size_t part_bytes = 1 << 17;
  for (const auto& [name, must_be_finite] : must_be_finite_) {
    const io::StoredTensor& tensor = examples.tensors.at(name);
    const bool has_rows = examples.batch.has(name);
    if (has_rows && rows == Rows::finite) continue;
    const std::size_t row_bytes = tensor.type.bytes().count() / (has_rows ? examples.batch.rows : 1);
    const auto part_rows = static_cast<std::int64_t>(part_bytes / (row_bytes + 1) + 1);
    const std::int64_t end = first + (has_rows ? count : 1);
    for (std::int64_t start = first; start < end; start += part_rows) {
      const Tensor part =
          has_rows ? io::view_rows(tensor, start, std::min(part_rows, end - start)) : io::view(tensor);
      const std::optional<BadFloat> bad = find_bad_float(part.bytes(), tensor.type.element, must_be_finite);
      if (!bad) continue;
      const std::int64_t row = start + static_cast<std::int64_t>(bad->offset / row_bytes);
      throw BadData{fmt::format("{}{} has {}", has_rows ? fmt::format("row {} of ", number(row)) : "",
                                tensor.origin, bad->is_nan ? "a NaN" : "an infinity")};
    }
  }
}

void DataCheck::check_indices(const Examples& examples, std::int64_t first, const RowNumber& number) const {
  Tensors inputs;
  for (const std::string& name : indices_.inputs()) {
    const io::StoredTensor& tensor = examples.tensors.at(name);
    inputs[name] = examples.batch.has(name) ? io::load_rows(tensor, first, rows_) : io::load(tensor);
  }
  const std::optional<IndexCheck::Finding> finding = indices_.find(inputs);
  if (!finding) return;
  std::vector<std::string> origins;
  for (const std::string& name : finding->inputs) origins.push_back(examples.tensors.at(name).origin);
  std::string place = origins.empty() ? "data of this shape" : fmt::format("{}", fmt::join(origins, " and "));
  if (finding->row) {
    place = fmt::format("row {} of {}", number(first + *finding->row), place);
  } else if (std::ranges::any_of(finding->inputs,
                                 [&](const std::string& name) { return examples.batch.has(name); })) {
    place = fmt::format("the batch that starts with row {} of {}", number(first), place);
  }
  throw BadData{fmt::format("in {}, {}", place, finding->problem)};
}

bool is_finite(const Tensor& tensor) {
  const ElementType element = tensor.type().element;
  return !is_floating(element) || !find_bad_float(tensor.bytes(), element, /*must_be_finite=*/true);
}

void check_evaluation_data(const Objective& objective, const Examples& examples,
                           std::int64_t batch_size) try {
  const std::int64_t rows = std::min(batch_size, examples.batch.rows);
  const DataCheck check{objective, examples, rows, true};
  // The last batch overlaps the one before, so that one graph serves all.
  for (std::int64_t first = 0; first < examples.batch.rows; first += rows)
    check.check(examples, std::min(first, examples.batch.rows - rows), rows);
} catch (const BadData& bad) {
  refuse("the evaluation data cannot be used: {}", bad.what());
}

}  // namespace troupe::pipeline
