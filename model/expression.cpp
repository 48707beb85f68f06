#include "troupe/expression.h"

#include "base/copy_bytes.h"
#include "base/elements.h"
#include "io/tensor_proto.h"
#include "model/expression_node.h"

namespace troupe {
namespace modeling {

Expression make_expression(Meaning meaning, std::vector<Expression> operands) {
  return Expression{std::make_shared<Expression::Node>(std::move(meaning), std::move(operands))};
}

graph::ModelParameter declare_parameter(std::string name, const Tensor& start) {
  return {.name = std::move(name),
          .type = start.type(),
          .read = io::stored(io::host_copy(start)).read,
          .learnable = is_floating(start.element()),
          .declared = true};
}

}  // namespace modeling

namespace nn {
namespace {

Expression integers(const std::vector<std::int64_t>& list) {
  return constant(Tensor::of({std::ssize(list)}, list));
}
Expression integer(std::int64_t number) { return constant(Tensor::of<std::int64_t>({}, {number})); }

/// SplitMix64's, so that any part of a weight can be drawn alone, and alike on every platform.
std::uint64_t mix_bits(std::uint64_t bits) {
  bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31U);
}

memory::ByteSource random_source(const std::string& name, Uniform range) {
  std::uint64_t seed = 0;
  for (const unsigned char letter : name) seed = mix_bits(seed + letter);
  return [seed, range](std::size_t offset, std::span<std::byte> part) {
    const std::size_t first = offset / sizeof(float);
    std::vector<float> numbers(divide_up(offset + part.size(), sizeof(float)) - first);
    for (std::uint64_t index = first; float& number : numbers) {
      const float unit = static_cast<float>(mix_bits(seed + ++index * 0x9e3779b97f4a7c15) >> 40U) * 0x1p-24F;
      number = range.low + unit * (range.high - range.low);
    }
    copy_bytes(std::as_bytes(std::span{numbers}).subspan(offset % sizeof(float), part.size()), part);
  };
}

Expression fold(const char* type, const Expression& x, const std::vector<std::int64_t>& axes) {
  return op(type, axes.empty() ? std::vector{x} : std::vector{x, integers(axes)}, {{"keepdims", 0}});
}

}  // namespace

Expression op(std::string type, std::vector<Expression> inputs, const Attributes& attributes) {
  modeling::Operator known{std::move(type)};
  for (const auto& [name, attribute] : attributes) {
    known.attributes[name] =
        std::visit([](const auto& value) { return graph::importer::Attribute{value}; }, attribute);
  }
  return modeling::make_expression(std::move(known), std::move(inputs));
}

Expression constant(const Tensor& value) { return modeling::make_expression(io::host_copy(value)); }

Expression constant_like(const Expression& like, double number) {
  return op("CastLike", {constant(Tensor::of<double>({}, {number})), like});
}

Expression parameter(std::string name, const Tensor& start) {
  return modeling::make_expression(modeling::declare_parameter(std::move(name), start));
}

Expression parameter(std::string name, Shape shape, Uniform start) {
  graph::ModelParameter weight{.type = {ElementType::float32, std::move(shape)}, .declared = true};
  weight.type.bytes();  // Refuses an impossible shape.
  weight.read = random_source(name, start);
  weight.name = std::move(name);
  return modeling::make_expression(std::move(weight));
}

Expression cast(const Expression& x, ElementType element) {
  return op("Cast", {x}, {{"to", io::onnx_data_type(element)}});
}
Expression softmax(const Expression& x, std::int64_t axis) { return op("Softmax", {x}, {{"axis", axis}}); }
Expression sum(const Expression& x, const std::vector<std::int64_t>& axes) {
  return fold("ReduceSum", x, axes);
}
Expression mean(const Expression& x, const std::vector<std::int64_t>& axes) {
  return fold("ReduceMean", x, axes);
}
Expression reshape(const Expression& x, const Shape& shape) { return op("Reshape", {x, integers(shape)}); }

Expression transpose(const Expression& x, const std::vector<std::int64_t>& order) {
  return op("Transpose", {x}, {{"perm", order}});
}

Expression slice(const Expression& x, std::int64_t axis, std::int64_t begin, std::int64_t end) {
  return op("Slice", {x, integers({begin}), integers({end}), integers({axis})});
}

Expression concat(std::vector<Expression> parts, std::int64_t axis) {
  return op("Concat", std::move(parts), {{"axis", axis}});
}

Expression positions(const Expression& x, std::int64_t axis) {
  return op("Range", {integer(0), op("Gather", {op("Shape", {x}), integer(axis)}), integer(1)});
}

}  // namespace nn
}  // namespace troupe
