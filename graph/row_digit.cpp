#include "graph/row_digit.h"

#include <algorithm>

#include "base/elements.h"
#include "base/overloaded.h"
#include "graph/inspect.h"

namespace troupe::graph {
namespace {

/// Whether a run of an axis begins and ends with the batch, as a time step does in [steps * rows].
bool is_whole_batches(RowDigit digit, std::int64_t start, std::int64_t step, Value part, Value whole) {
  const auto whole_number = [&](std::int64_t size) { return size % digit.period() == 0; };
  return step == 1 && whole_number(start) && whole_number(part.size(digit.axis)) &&
         whole_number(whole.size(digit.axis));
}

bool attention_carries(Value y, std::size_t position, std::int64_t axis) {
  const bool by_query = position == 0 || position == 3;
  if (axis == 1) return by_query && !y.node().as<kernels::Attention>()->diagonal;
  const std::int64_t key_heads = y.input(1).size(2);
  return axis == 0 || (axis == 2 && (key_heads == y.size(2) || (by_query && key_heads == 1)));
}

bool primitive_carries(Value y, std::size_t position, RowDigit digit) {
  using namespace kernels;
  const std::int64_t axis = digit.axis;
  const std::int64_t last = y.rank() - 1;
  const auto concatenates_batches = [&](NodeIndex part) {
    return is_whole_batches(digit, 0, 1, {y.builder(), part}, y);
  };
  return std::visit(
      Overloaded{[&](const Pad& pad) {
                   return is_whole_batches(digit, pad.before[axis], pad.step[axis], y.input(0), y);
                 },
                 [&](const Concat& concat) {
                   return axis != concat.axis || std::ranges::all_of(y.node().inputs, concatenates_batches);
                 },
                 [&](const Gather& gather) { return position == 1 || axis != gather.axis; },
                 [&](const Scatter& scatter) { return axis != scatter.axis; },
                 [&](const Reduce& reduce) { return !std::ranges::binary_search(reduce.axes, axis); },
                 [&](const ArgReduce& reduce) { return axis != reduce.axis; },
                 [&](const Scan& scan) { return axis != scan.axis; },
                 [&](const Sort& sort) { return axis != sort.axis; },
                 [&](const MatMul&) { return position == 2 || axis != (position == 0 ? last : last - 1); },
                 [&](const Convolution& convolution) {
                   return position == 0 && axis == 0 &&
                          convolution.pass != Convolution::Pass::weight_gradient;
                 },
                 [&](const GroupedMatMul&) { return position < 2 && axis == 0; },
                 [&](const QuantizedMatMul&) { return (position == 0 || position == 4) && axis == 0; },
                 [&](const Dequantize& kind) {
                   return (axis != last || kind.packing == 1) && (axis != kind.axis || kind.block == 1);
                 },
                 [&](const Suppress&) { return axis == 0; },
                 [&](const Attention&) { return attention_carries(y, position, axis); },
                 [&](const LogLikelihood&) { return axis != last; },
                 [&](const Pool&) { return axis < 2; },
                 [&](const Softmax&) { return axis != last; },
                 [&](const Normalize&) { return position == 0 && axis != last; },
                 [](const auto&) { return true; }},
      *y.node().as<Primitive>());
}

}  // namespace

std::optional<RowDigit> RowDigit::at_stride(const Shape& shape, std::int64_t stride, std::int64_t rows) {
  const Strides strides = dense_strides(shape);
  for (std::int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    const RowDigit digit{axis, stride / strides[axis], rows};
    if (stride % strides[axis] == 0 && shape[axis] % digit.period() == 0) return digit;
  }
  return std::nullopt;
}

std::optional<RowDigit> carry_forward(Value y, std::size_t position, RowDigit digit) {
  const Node& node = y.node();
  bool carried = true;
  if (const auto* transpose = node.as<Transpose>()) {
    digit.axis = inverse_order(transpose->permutation)[digit.axis];
  } else if (const auto* slice = node.as<Slice>()) {
    carried = is_whole_batches(digit, slice->start[digit.axis], slice->step[digit.axis], y, y.input(0));
  } else if (!node.is_view()) {
    carried = primitive_carries(y, position, digit);
  }
  return carried ? std::optional{digit} : std::nullopt;
}

std::vector<std::optional<RowDigit>> carry_back(Value y, RowDigit digit) {
  RowDigit source = digit;
  if (const auto* transpose = y.node().as<Transpose>()) source.axis = transpose->permutation[digit.axis];
  std::vector<std::optional<RowDigit>> sources(y.node().inputs.size());
  for (std::size_t position = 0; position < sources.size(); ++position) {
    const Value x = y.input(position);
    if (x.rank() == y.rank() && x.count() > 0 && carry_forward(y, position, source))
      sources[position] = source;
  }
  return sources;
}

Operation for_rows(Operation operation, RowDigit digit, std::int64_t rows) {
  const auto rescale = [&](Shape& places) { places[digit.axis] = places[digit.axis] / digit.rows * rows; };
  if (auto* view = std::get_if<Slice>(&operation)) rescale(view->start);
  if (auto* pad = std::get_if<kernels::Pad>(std::get_if<kernels::Primitive>(&operation)))
    rescale(pad->before);
  return operation;
}

std::optional<std::int64_t> indexed_axis(const Node& node) {
  if (const auto* gather = node.as<kernels::Gather>()) return gather->axis;
  if (const auto* scatter = node.as<kernels::Scatter>()) return scatter->axis;
  return std::nullopt;
}

std::optional<std::vector<std::int64_t>> source_strides(Value x, std::int64_t stride, std::int64_t rows) {
  const Node& node = x.node();
  const std::optional<RowDigit> digit = RowDigit::at_stride(x.shape(), stride, rows);
  std::vector<std::int64_t> strides(node.inputs.size());
  // Random numbers are keyed by the position in the whole batch.
  if (node.as<kernels::Random>()) return strides;
  if (digit && node.as<Broadcast>() && x.input(0).size(digit->axis) == 1) return strides;
  if (x.builder().is_constant(x) && (x.count() <= evaluated_elements_max || indexed_axis(node)))
    return std::nullopt;
  if (node.as<Reshape>()) return std::vector{stride};
  if (!digit || !(node.is_view() || node.as<kernels::Primitive>())) return std::nullopt;

  const std::vector<std::optional<RowDigit>> sources = carry_back(x, *digit);
  for (std::size_t position = 0; position < sources.size(); ++position) {
    if (sources[position]) strides[position] = sources[position]->stride(x.input(position).shape());
  }
  if (std::ranges::count(strides, 0) == std::ssize(strides)) return std::nullopt;
  return strides;
}

std::optional<RowDigit> digit_of_indices(Value indices, RowDigit indexed, std::int64_t size) {
  const Value compact = unbroadcast(indices);
  const Tensor tensor = compact.builder().evaluate(compact);
  std::vector<std::int64_t> places;
  for (const std::int64_t index : tensor.values<std::int64_t>())
    places.push_back(index < 0 ? index + size : index);

  const auto row_of = [&](std::int64_t place) { return place / indexed.inner % indexed.rows; };
  const std::int64_t stride = std::ranges::find_if(places, row_of) - places.begin();
  if (stride == 0) return std::nullopt;
  for (std::int64_t element = 0; element < std::ssize(places); ++element) {
    const std::int64_t row = element / stride % indexed.rows;
    if (row_of(places[element]) != row) return std::nullopt;
    if (row > 0 && places[element] != places[element - stride] + indexed.inner) return std::nullopt;
  }
  return RowDigit::at_stride(compact.shape(), stride, indexed.rows);
}

bool rows_are_equal(Value constant, std::int64_t stride, std::int64_t rows) {
  const Tensor tensor = constant.builder().evaluate(constant);
  const std::size_t row_bytes = stride * byte_width(constant.element());
  for (auto rest = tensor.bytes(); !rest.empty(); rest = rest.subspan(row_bytes * rows)) {
    const std::size_t shifted_bytes = row_bytes * (rows - 1);
    if (!std::ranges::equal(rest.first(shifted_bytes), rest.subspan(row_bytes, shifted_bytes))) return false;
  }
  return true;
}

}  // namespace troupe::graph
