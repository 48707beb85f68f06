#include "graph/onnx/call.h"

#include "base/text.h"
#include "graph/onnx/limits.h"
#include "io/tensor_proto.h"

namespace troupe::graph::importer {
namespace {

template <class T>
T attribute_or(const Attributes& attributes, std::string_view name, std::optional<T> fallback) {
  const auto found = attributes.find(name);
  if (found == attributes.end()) {
    if (!fallback) refuse("the attribute {} is missing", quote(name));
    return *std::move(fallback);
  }
  if (!std::holds_alternative<T>(found->second)) refuse("the attribute {} has the wrong type", quote(name));
  return std::get<T>(found->second);
}

template <class T>
std::vector<T> elements_of(Value value, std::optional<double> guess = {}) {
  const Tensor tensor = value.builder().decide(cast(value, element_type_of<T>()), guess);
  return {tensor.values<T>().begin(), tensor.values<T>().end()};
}

Value single(Value value) {
  if (value.count() != 1) refuse("expected one value, got {}", to_string(value.type()));
  return value;
}

}  // namespace

Value Call::operator[](std::size_t position) const {
  const std::optional<Value> input = optional(position);
  if (!input) refuse("input {} is missing", position);
  return *input;
}

std::optional<Value> Call::optional(std::size_t position) const {
  return position < inputs.size() ? inputs[position] : std::nullopt;
}

std::vector<Value> Call::all_inputs() const {
  std::vector values{(*this)[0]};
  while (values.size() < inputs.size()) values.push_back((*this)[values.size()]);
  return values;
}

Sequences& Call::sequences() const {
  if (control == nullptr) refuse("only an ONNX file can have sequences");
  return control->sequences();
}

const Sequence& Call::sequence(std::size_t position) const {
  const Sequence* found = sequences().find((*this)[position]);
  if (found == nullptr) refuse("input {} must be a sequence", position);
  return *found;
}

std::vector<Value> Call::repeat(const std::vector<Value>& body_inputs, std::size_t outputs_min) const {
  if (!body) refuse("it has no body");
  std::vector<Value> results = control->repeat(*body, body_inputs);
  if (results.size() < outputs_min)
    refuse("its body has {}, and needs {}", counted(results.size(), "output"), outputs_min);
  return results;
}

Value Call::uniform(const Shape& shape) const {
  return random_uniform(builder, shape, rows, control != nullptr ? control->next_draw() : 0);
}

std::int64_t Call::integer(std::string_view attribute) const {
  return attribute_or<std::int64_t>(attributes, attribute, std::nullopt);
}

std::int64_t Call::integer(std::string_view attribute, std::int64_t fallback) const {
  return attribute_or<std::int64_t>(attributes, attribute, fallback);
}

double Call::real(std::string_view attribute, double fallback) const {
  return attribute_or<double>(attributes, attribute, fallback);
}

std::string Call::text(std::string_view attribute, std::string_view fallback) const {
  return attribute_or<std::string>(attributes, attribute, std::string{fallback});
}

ElementType Call::element(std::string_view attribute, ElementType fallback) const {
  return io::element_type_from_onnx(static_cast<std::int32_t>(integer(attribute, 0))).value_or(fallback);
}

Value Call::tensor(std::string_view attribute) const {
  return stored(attribute_or<TensorIndex>(attributes, attribute, std::nullopt));
}

Shape Call::integers(std::string_view attribute) const {
  return attribute_or<Shape>(attributes, attribute, Shape{});
}

std::vector<double> Call::reals(std::string_view attribute) const {
  return attribute_or<std::vector<double>>(attributes, attribute, std::vector<double>{});
}

std::vector<std::string> Call::texts(std::string_view attribute) const {
  return attribute_or<std::vector<std::string>>(attributes, attribute, std::vector<std::string>{});
}

Shape Call::integers(std::string_view attribute, std::size_t position) const {
  const std::optional<Value> input = optional(position);
  return input ? integers_of(*input) : integers(attribute);
}

Shape integers_of(Value value) { return elements_of<std::int64_t>(value); }
std::int64_t integer_of(Value value, std::optional<double> guess) {
  return elements_of<std::int64_t>(single(value), guess).front();
}
std::vector<double> reals_of(Value value) { return elements_of<double>(value); }
double real_of(Value value) { return reals_of(single(value)).front(); }

Value list_of(Builder& builder, const Shape& integers) {
  return builder.literal(Tensor::of({std::ssize(integers)}, integers));
}

Value list_of(Builder& builder, const std::vector<double>& reals, ElementType element) {
  return builder.literal(
      builder.evaluate(cast(builder.literal(Tensor::of({std::ssize(reals)}, reals)), element)));
}

Shape sizes(Value x, std::int64_t begin, std::int64_t end) {
  Shape shape;
  for (std::int64_t axis = begin; axis < end; ++axis) shape.push_back(x.size(axis));
  return shape;
}

Value flatten(Value x, std::int64_t axis) {
  if (axis != x.rank()) axis = normalize_axis(axis, x.rank());
  return reshape(x, {element_count(sizes(x, 0, axis)), element_count(sizes(x, axis, x.rank()))});
}

Value positions_of_true(Value x) {
  Builder& builder = x.builder();
  const Value flags = reshape(cast(x, ElementType::boolean), {x.count()});
  const Value ones = cast(flags, ElementType::int64);
  const std::int64_t count = integer_of(sum(ones, {0}), static_cast<double>(x.count()));
  // All the others go to one more place, at the end.
  const Value places =
      select(flags, scan(Reduction::sum, ones, 0) - 1, scalar_like(ones, static_cast<double>(count)));
  const Value room = full(builder, {ElementType::int64, {count + 1}}, 0);
  const Value positions =
      slice(scatter_elements(room, places, iota(builder, x.count()), 0, Reduction::replace), 0, 0, count);
  return builder.is_constant(x) ? builder.literal(builder.evaluate(positions)) : positions;
}

std::vector<Value> split_along(Value x, std::int64_t axis, const Shape& lengths) {
  std::vector<Value> parts;
  std::int64_t start = 0;
  for (const std::int64_t length : lengths) {
    parts.push_back(slice(x, axis, start, length));
    start += length;
  }
  if (start != x.size(axis)) refuse("the parts {} do not add up to {}", to_string(lengths), x.size(axis));
  return parts;
}

std::vector<Value> chunks(Value x, std::int64_t axis, std::int64_t count) {
  if (x.size(axis) % count != 0) {
    refuse("axis {} of {} does not divide into {} parts", axis, to_string(x.shape()), count);
  }
  const std::int64_t size = x.size(axis) / count;
  std::vector<Value> parts;
  while (std::ssize(parts) < count) parts.push_back(slice(x, axis, std::ssize(parts) * size, size));
  return parts;
}

void require_rank(Value x, std::int64_t lowest, std::int64_t highest) {
  if (x.rank() < lowest) refuse("expected at least {} axes, got {}", lowest, to_string(x.shape()));
  if (x.rank() > highest) refuse("expected at most {} axes, got {}", highest, to_string(x.shape()));
}

void require_within_limits(Value x) {
  require_rank(x, 0, rank_max);
  x.type().bytes();
}

void require_count(std::string_view list, std::size_t given, std::size_t count) {
  if (given != count)
    refuse("expected {} in {}, got {}", counted(count, "entry", "entries"), quote(list), given);
}

std::int64_t checked_extent(std::string_view what, std::int64_t extent, std::int64_t lowest) {
  if (extent < lowest || extent > extent_max) {
    refuse("{} must be from {} to {}, got {}", what, lowest, extent_max, extent);
  }
  return extent;
}

Results apply_widened(Formula formula, const Call& call) {
  const ElementType element = call[0].element();
  if (!is_half(element)) return formula(call);
  Call wide = call;
  for (std::optional<Value>& input : wide.inputs) input = widen_optional(input);
  Results results = formula(wide);
  for (Value& result : results.values) {
    if (result.element() == ElementType::float32) result = cast(result, element);
  }
  return results;
}

}  // namespace troupe::graph::importer
