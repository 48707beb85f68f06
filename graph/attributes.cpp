#include "graph/attributes.h"

#include <bit>

#include "base/overloaded.h"

namespace troupe::graph {
namespace {

/// Spells fields of any type as integers.
struct AttributeWriter {
  Attributes numbers;

  template <class... Fields>
  bool operator()(const Fields&... fields) {
    return (write(fields), ...), true;
  }

  template <class Field>
  void write(Field field) {
    numbers.push_back(static_cast<std::int64_t>(field));
  }

  template <class Field>
  void write(const std::optional<Field>& field) {
    (*this)(field.has_value(), field.value_or(Field{}));
  }

  void write(double field) { write(std::bit_cast<std::int64_t>(field)); }

  void write(const Shape& field) {
    write(field.size());
    numbers.insert(numbers.end(), field.begin(), field.end());
  }

  void write(const kernels::Random& field) { (*this)(field.sequence, field.elements_per_row); }
  void write(const kernels::Dropout& field) { (*this)(field.random, field.ratio, field.factor); }
  void write(const kernels::Dequantize& field) {
    (*this)(field.packing, field.axis, field.block, field.allows_int8_factor);
  }

  void write(const kernels::Window& field) {
    (*this)(field.size, field.strides, field.dilations, field.padding_before);
  }
};

bool write_attributes(AttributeWriter& write, const kernels::Primitive& primitive) {
  using namespace kernels;
  write(primitive.index());
  return std::visit(
      Overloaded{[&](const Unary& it) { return write(it.function); },
                 [&](const Binary& it) { return write(it.function); },
                 [&](const Random& it) { return write(it); },
                 [&](const Pad& it) { return write(it.before, it.step); },
                 [&](const Concat& it) { return write(it.axis); },
                 [&](const Gather& it) { return write(it.axis, it.wraps); },
                 [&](const Scatter& it) { return write(it.axis, it.reduction); },
                 [&](const Reduce& it) { return write(it.reduction, it.axes); },
                 [&](const ArgReduce& it) { return write(it.reduction, it.axis, it.prefers_last); },
                 [&](const Scan& it) { return write(it.reduction, it.axis); },
                 [&](const Sort& it) { return write(it.axis, it.descending); },
                 [&](const MatMul& it) { return write(it.activation); },
                 [&](const Convolution& it) { return write(it.pass, it.window, it.groups, it.activation); },
                 [&](const Pool& it) { return write(it.kind, it.window); },
                 [&](const Softmax& it) { return write(it.logarithm); },
                 [&](const Normalize& it) { return write(it.centered, it.epsilon); },
                 [&](const Dequantize& it) { return write(it); },
                 [&](const LogLikelihood& it) { return write(it.wraps); },
                 [&](const Attention& it) {
                   return write(it.scale, it.diagonal, it.keeps_statistics, it.soft_cap, it.dropout);
                 },
                 [&](const Suppress& it) { return write(it.threshold); },
                 [&](const GroupedMatMul& it) { return write(it.pass, it.quantization); },
                 [&](const QuantizedMatMul& it) { return write(it.packing, it.block, it.may_round_left); },
                 [&](const IntegerMatMul& it) { return write(it.step, it.depth); },
                 [&](const StorePages& it) { return write(it.layer); },
                 [&](const PagedAttention& it) { return write(it.scale, it.soft_cap, it.window); },
                 [](const AttentionGradient&) { return true; },  // It reads its own Attention.
                 []<class Other>(const Other&) { return std::is_empty_v<Other>; }},
      primitive);
}

}  // namespace

std::optional<Attributes> attributes_of(const Node& node) {
  AttributeWriter write;
  write.numbers.reserve(16);
  write(node.operation.index());
  const bool is_written =
      std::visit(Overloaded{[&](const kernels::Primitive& it) { return write_attributes(write, it); },
                            [&](const Parameter& it) { return write(it.index); },
                            [&](const Transpose& it) { return write(it.permutation); },
                            [&](const Slice& it) { return write(it.start, it.step); },
                            [&](const Unpack& it) { return write(it.result); },
                            []<class Other>(const Other&) { return std::is_empty_v<Other>; }},
                 node.operation);
  return is_written ? std::optional{std::move(write.numbers)} : std::nullopt;
}

}  // namespace troupe::graph
