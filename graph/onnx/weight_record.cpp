#include "graph/onnx/weight_record.h"

#include <algorithm>

#include "base/text.h"

namespace troupe::graph::importer {
namespace {

/// Its value has a line for each list: a heading, and then the names, each after a tab.
constexpr std::string_view record_key = "troupe.weights";

std::string record_line(std::string heading, const std::vector<std::string>& names) {
  for (const std::string& name : names) heading += '\t' + printable(name);
  return heading + '\n';
}

}  // namespace

std::optional<WeightRecord> read_record(const onnx::ModelProto& model) {
  const auto entry =
      std::ranges::find(model.metadata_props(), record_key, &onnx::StringStringEntryProto::key);
  if (entry == model.metadata_props().end()) return std::nullopt;
  WeightRecord record;
  for (const std::string_view line : split(entry->value(), '\n')) {
    const std::vector<std::string_view> words = split(line, '\t');
    std::vector<std::string> names(words.begin() + 1, words.end());
    if (words.front() == "parameters") {
      record.parameters = std::move(names);
    } else if (words.front() == "buffers") {
      record.buffers = std::move(names);
    } else if (words.front() == "tied") {
      record.ties.push_back(std::move(names));
    }
  }
  return record;
}

void write_record(const WeightRecord& record, onnx::ModelProto& model) {
  std::string text = record_line("parameters", record.parameters) + record_line("buffers", record.buffers);
  for (const std::vector<std::string>& names : record.ties) text += record_line("tied", names);
  auto& entries = *model.mutable_metadata_props();
  const auto found = std::ranges::find(entries, record_key, &onnx::StringStringEntryProto::key);
  onnx::StringStringEntryProto& entry = found != entries.end() ? *found : *entries.Add();
  entry.set_key(std::string{record_key});
  entry.set_value(text);
}

}  // namespace troupe::graph::importer
