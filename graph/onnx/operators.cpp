#include "graph/onnx/operators.h"

#include <algorithm>
#include <unordered_map>

#include "base/text.h"
#include "graph/onnx/contrib/contrib.h"
#include "io/tensor_proto.h"

namespace troupe::graph::importer {
namespace {

/// The choices that an operator's list gives for an attribute, which are none if it takes any value.
std::optional<std::string_view> choices_for(const Operator& known, std::string_view attribute) {
  for (const std::string_view entry : split(known.attributes, ' ')) {
    const std::vector<std::string_view> sides = split(entry, '=');
    if (sides.front() == attribute) return sides.size() > 1 ? sides.back() : "";
  }
  return std::nullopt;
}

std::vector<std::string> texts_in(const Attribute& attribute) {
  if (const auto* text = std::get_if<std::string>(&attribute)) return {*text};
  if (const auto* number = std::get_if<std::int64_t>(&attribute)) return {std::to_string(*number)};
  if (const auto* texts = std::get_if<std::vector<std::string>>(&attribute)) return *texts;
  return {};
}

std::optional<std::string> unsupported_value(const Attribute& attribute, std::string_view choices) {
  if (choices == "element") {
    const auto* number = std::get_if<std::int64_t>(&attribute);
    const auto type = static_cast<std::int32_t>(number ? *number : 0);
    if (type != 0 && !io::element_type_from_onnx(type)) return io::onnx_data_type_name(type);
  } else if (!choices.empty()) {
    const std::vector<std::string_view> allowed = split(choices, '|');
    for (const std::string& text : texts_in(attribute)) {
      if (std::ranges::find(allowed, text) == allowed.end()) return text;
    }
  }
  return std::nullopt;
}

using OperatorsByName = std::unordered_map<std::string_view, const Operator*>;

OperatorsByName by_name(std::initializer_list<std::span<const Operator>> families) {
  OperatorsByName all;
  for (const auto family : families) {
    for (const Operator& known : family) all.emplace(known.name, &known);
  }
  return all;
}

}  // namespace

const Operator* find_operator(std::string_view name, std::string_view domain) {
  static const OperatorsByName standard =
      by_name({arithmetic_operators(), attention_operators(), control_operators(), indexing_operators(),
               layer_operators(), product_operators(), quantization_operators(), random_operators(),
               recurrent_operators(), reduction_operators(), region_operators(), resampling_operators(),
               selection_operators(), sequence_operators(), shape_operators(), signal_operators(),
               window_operators()});
  static const OperatorsByName contrib =
      by_name({contrib_attention_operators(), contrib_expert_operators(), contrib_layer_operators(),
               contrib_quantization_operators()});
  if (!domain.empty() && domain != "com.microsoft") return nullptr;
  const OperatorsByName& operators = domain.empty() ? standard : contrib;
  const auto found = operators.find(name);
  return found == operators.end() ? nullptr : found->second;
}

std::vector<std::string> unsupported_attributes(const Operator& known, const Attributes& attributes) {
  std::vector<std::string> descriptions;
  for (const auto& [name, attribute] : attributes) {
    if (const auto choices = choices_for(known, name); !choices) {
      descriptions.push_back(fmt::format("{} with the attribute {}", known.name, name));
    } else if (const auto value = unsupported_value(attribute, *choices)) {
      descriptions.push_back(fmt::format("{} with {} = {}", known.name, name, *value));
    }
  }
  return descriptions;
}

}  // namespace troupe::graph::importer
