#include <fmt/core.h>

#include <algorithm>

#include "base/table.h"
#include "base/text.h"
#include "troupe/inspect.h"

namespace troupe {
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

std::string values_table(const std::string& heading, const std::vector<OnnxSummary::Value>& values) {
  Table table{"ll"};
  table.add({heading, "type"});
  for (const auto& [name, type] : values) table.add({printable(name), type});
  return table.text() + '\n';
}

std::string parameters_table(const std::vector<OnnxSummary::Parameter>& parameters) {
  Table table{"llrl"};
  table.add({"parameter", "type", "size", "module"});
  Bytes total;
  for (const auto& [name, type, size, module_paths] : parameters) {
    table.add({printable(name), type, to_string(size), first_few(module_paths)});
    total += size;
  }
  return fmt::format("{}{}, {} in all\n\n", table.text(), counted(parameters.size(), "parameter"),
                     to_string(total));
}

}  // namespace

std::string to_string(const OnnxSummary& summary) {
  std::string text =
      fmt::format("{}: opset {}, made by {}\n\n", printable(summary.file.string()), summary.opset,
                  summary.producer.empty() ? "an unnamed tool" : printable(summary.producer));
  text += values_table("input", summary.inputs);
  if (!summary.optional_inputs.empty())
    text += fmt::format("These inputs have defaults, and may be given: {}\n\n",
                        quote_all(summary.optional_inputs));
  text += values_table("output", summary.outputs) + parameters_table(summary.parameters);

  Table operators{"lr"};
  operators.add({"operator", "nodes"});
  for (const auto& [name, count] : summary.operators) operators.add({printable(name), std::to_string(count)});
  text += operators.text() + '\n';
  if (summary.unsupported.empty())
    return text + "troupe supports all of its operators, attributes and element types.\n";
  return text + fmt::format("troupe does not support:{}\n", summary.unsupported);
}

}  // namespace troupe
