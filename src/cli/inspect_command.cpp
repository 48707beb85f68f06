#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "cli/commands.h"
#include "graph/onnx/summary.h"
#include "pipeline/report/table.h"

namespace troupe::cli {
namespace {

/// "a, b and 3 more"
std::string first_few(std::vector<std::string> names) {
  constexpr std::size_t shown_max = 2;
  std::ranges::sort(names);
  names.erase(std::unique(names.begin(), names.end()), names.end());
  std::string text;
  for (std::size_t index = 0; index < std::min(names.size(), shown_max); ++index)
    text += (index > 0 ? ", " : "") + printable(names[index]);
  return names.size() > shown_max ? fmt::format("{} and {} more", text, names.size() - shown_max) : text;
}

void print_values(const std::string& heading, const std::vector<graph::OnnxSummary::Value>& values) {
  pipeline::Table table{"ll"};
  table.add({heading, "type"});
  for (const auto& [name, type] : values) table.add({printable(name), type});
  fmt::print("{}\n", table.text());
}

void print_parameters(const std::vector<graph::OnnxSummary::Parameter>& parameters) {
  pipeline::Table table{"llrl"};
  table.add({"parameter", "type", "size", "module"});
  Bytes total;
  for (const auto& [name, type, size, module_paths] : parameters) {
    table.add({printable(name), type, to_string(size), first_few(module_paths)});
    total += size;
  }
  fmt::print("{}{}, {} in all\n\n", table.text(), counted(parameters.size(), "parameter"), to_string(total));
}

}  // namespace

void run_inspection(const std::string& model) {
  const graph::OnnxSummary summary = graph::summarize_onnx(model);
  fmt::print("{}: opset {}, made by {}\n\n", printable(model), summary.opset,
             summary.producer.empty() ? "an unnamed tool" : printable(summary.producer));
  print_values("input", summary.inputs);
  if (!summary.optional_inputs.empty())
    fmt::print("These inputs have defaults, and may be given: {}\n\n", quote_all(summary.optional_inputs));
  print_values("output", summary.outputs);
  print_parameters(summary.parameters);

  pipeline::Table operators{"lr"};
  operators.add({"operator", "nodes"});
  for (const auto& [name, count] : summary.operators) operators.add({printable(name), std::to_string(count)});
  fmt::print("{}\n", operators.text());

  if (summary.unsupported.empty()) {
    fmt::print("troupe supports all of its operators, attributes and element types.\n");
  } else {
    fmt::print("troupe does not support:{}\n", summary.unsupported);
  }
}

}  // namespace troupe::cli
