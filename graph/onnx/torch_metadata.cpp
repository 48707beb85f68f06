#include "graph/onnx/torch_metadata.h"

#include <cctype>

#include "base/text.h"
#include "graph/onnx/wire.h"

namespace troupe::graph::importer {
namespace {

constexpr int graph_metadata_field = 16;
constexpr int value_metadata_field = 4;

/// Empty unless both marks are there.
std::string_view between(std::string_view text, std::string_view opening, std::string_view closing) {
  const std::size_t start = text.find(opening);
  if (start == std::string_view::npos) return {};
  text.remove_prefix(start + opening.size());
  const std::size_t end = text.find(closing);
  return end == std::string_view::npos ? std::string_view{} : text.substr(0, end);
}

/// At the commas that lie in no brackets.
std::vector<std::string> split_arguments(std::string_view text) {
  std::vector<std::string> arguments(1);
  int depth = 0;
  for (const char one : text) {
    depth += one == '[' || one == '(' ? 1 : one == ']' || one == ')' ? -1 : 0;
    if (one == ',' && depth == 0) {
      arguments.emplace_back();
    } else if (one != ' ') {
      arguments.back() += one;
    }
  }
  if (arguments.back().empty()) arguments.pop_back();
  return arguments;
}

std::vector<std::string> values_in(std::string_view text) {
  const auto is_in_name = [](unsigned char one) { return std::isalnum(one) != 0 || one == '_'; };
  const std::vector<std::string_view> parts = split(text, '%');
  std::vector<std::string> values;
  for (const std::string_view part : std::span{parts}.subspan(1))
    values.emplace_back(part.begin(), std::ranges::find_if_not(part, is_in_name));
  return values;
}

std::string signature_text(const onnx::GraphProto& graph) {
  return metadata_of(graph, graph_metadata_field, "pkg.torch.export.ExportedProgram.graph_signature")
      .value_or("");
}

}  // namespace

GraphSignature::GraphSignature(const onnx::GraphProto& graph) {
  const std::string whole = signature_text(graph);
  const auto add = [&](std::string_view placeholder, std::string_view kind, std::string_view entry) {
    if (kind == "PARAMETER" || kind == "BUFFER" || kind == "CONSTANT_TENSOR") {
      entries_.push_back(
          {std::string{placeholder}, std::string{between(entry, "target='", "'")}, kind == "PARAMETER"});
      by_placeholder_[entries_.back().placeholder] = by_target_[entries_.back().target] = entries_.size() - 1;
    }
  };
  // "p_w: PARAMETER target='w'"
  for (const std::string_view line : split(whole, '\n'))
    add(trim(line.substr(0, line.find(':'))), between(line, ": ", " "), line);
  // Older releases: "InputSpec(kind=<InputKind.PARAMETER: 2>, arg=TensorArgument(name='p_w'), target='w', "
  for (const std::string_view entry : split(whole, '<'))
    add(between(entry, "name='", "'"), between(entry, "InputKind.", ":"), entry);
}

const SignatureEntry* GraphSignature::find_in(const Index& index, const std::string& name) const {
  const auto found = index.find(name);
  return found != index.end() ? &entries_[found->second] : nullptr;
}

std::vector<std::string> signature_outputs(const onnx::GraphProto& graph) {
  const std::string whole = signature_text(graph);
  std::vector<std::string> outputs;
  for (const std::string_view line : split(whole, '\n')) {
    if (line.ends_with(": USER_OUTPUT")) outputs.emplace_back(trim(line.substr(0, line.find(':'))));
  }
  return outputs;
}

// "%y : [num_users=1] = call_function[target=torch.ops.aten.linear.default](args = (%x, %p_w), kwargs = {})"
std::optional<FxCall> fx_call_of(const onnx::NodeProto& node) {
  const std::string text = metadata_of(node, node_metadata_field, "pkg.torch.onnx.fx_node").value_or("");
  const std::size_t arguments = text.find("(args = (");
  if (arguments == std::string::npos) return std::nullopt;
  return FxCall{std::string{between(text, "%", " ")}, std::string{between(text, "torch.ops.aten.", ".")},
                split_arguments(between(text, "(args = (", "), kwargs")),
                values_in(std::string_view{text}.substr(arguments))};
}

std::map<std::string, std::vector<std::string>> folded_values(const onnx::GraphProto& graph) {
  std::map<std::string, std::vector<std::string>> folded;
  for (const auto* values : {&graph.value_info(), &graph.input(), &graph.output()}) {
    for (const onnx::ValueInfoProto& value : *values) {
      // "['fc.weight', 'val_3']"
      const auto list = metadata_of(value, value_metadata_field, "pkg.onnxscript.optimizer.folded_from");
      if (!list) continue;
      const std::vector<std::string_view> parts = split(*list, '\'');
      std::vector<std::string>& names = folded[value.name()];
      for (std::size_t part = 1; part < parts.size(); part += 2) names.emplace_back(parts[part]);
    }
  }
  return folded;
}

}  // namespace troupe::graph::importer
