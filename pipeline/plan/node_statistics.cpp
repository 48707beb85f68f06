#include "pipeline/plan/node_statistics.h"

#include <charconv>
#include <unordered_map>

#include "base/errors.h"
#include "base/log.h"
#include "base/text.h"
#include "io/file.h"

namespace troupe::pipeline {
namespace {

constexpr std::array columns{&NodeSizes::inputs, &NodeSizes::initializers, &NodeSizes::outputs,
                             &NodeSizes::temporaries};

/// ONNX Runtime writes commas, and a spreadsheet may save any of these.
constexpr std::string_view separators = ",;\t";

/// No sum of such sizes overflows.
constexpr double statistic_max = 0x1p50;

/// A spreadsheet puts quotes around some cells or all, and doubles those within.
std::string unquoted(std::string_view cell) {
  if (cell.size() < 2 || !cell.starts_with('"') || !cell.ends_with('"')) return std::string{cell};
  std::string text;
  for (std::size_t index = 1; index + 1 < cell.size(); index += cell[index] == '"' ? 2 : 1)
    text += cell[index];
  return text;
}

/// A spreadsheet writes a large number as 1.2E+11. Without an exponent, a point may be grouping digits.
std::optional<Bytes> parse_size(std::string_view text) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const bool is_plain =
      text.find('.') == std::string_view::npos || text.find_first_of("eE") != std::string_view::npos;
  const bool is_size =
      error == std::errc{} && end == text.data() + text.size() && number >= 0 && number <= statistic_max;
  return is_plain && is_size ? std::optional{Bytes{static_cast<std::size_t>(number)}} : std::nullopt;
}

/// Takes the numbers off the end, since a name may hold commas, and leaves the key.
std::optional<NodeSizes> take_sizes(std::string_view& row) {
  NodeSizes sizes;
  for (std::size_t column = columns.size(); column-- > 0;) {
    const std::size_t separator = row.find_last_of(separators);
    if (separator == std::string_view::npos) return std::nullopt;
    const std::optional<Bytes> size = parse_size(trim(unquoted(trim(row.substr(separator + 1)))));
    if (!size) return std::nullopt;
    sizes.*columns[column] = *size;
    row = trim(row.substr(0, separator));
  }
  return sizes;
}

/// Those at the end, which a spreadsheet adds to make its rows equally long.
std::string_view without_empty_cells(std::string_view row) {
  for (;;) {
    const std::size_t separator = row.find_last_of(separators);
    if (!unquoted(trim(row.substr(separator + 1))).empty()) return row;
    if (separator == std::string_view::npos) return {};
    row = trim(row.substr(0, separator));
  }
}

}  // namespace

NodeStatistics read_node_statistics(const std::filesystem::path& path, std::span<const std::string> keys) {
  std::unordered_map<std::string_view, graph::Origin> nodes;
  for (graph::Origin node = 0; node < std::ssize(keys); ++node) nodes.emplace(trim(keys[node]), node);
  NodeStatistics statistics;
  const std::string text = io::read_text(path);
  for (int number = 0; const std::string_view line : split(text, '\n')) {
    ++number;
    std::string_view row = without_empty_cells(trim(line));
    if (row.empty() || row.starts_with('#') || row.starts_with("\"#")) continue;
    const std::optional<NodeSizes> sizes = take_sizes(row);
    if (!sizes) {
      refuse("line {} of {} is not a node's key and four numbers of bytes: {}", number, quote(path.string()),
             quote(line.substr(0, 200)));
    }
    ++statistics.row_count;
    const auto node = nodes.find(trim(unquoted(row)));
    if (node == nodes.end()) continue;
    ++statistics.matched_row_count;
    NodeSizes& largest = statistics.matched[node->second];
    for (const auto column : columns) largest.*column = std::max(largest.*column, *sizes.*column);
  }
  return statistics;
}

std::string node_statistics_csv(std::span<const NodeSizes> sizes, std::span<const std::string> keys) {
  std::string text = "#name,input_sizes,initializers_sizes,total_dynamic_sizes,total_temp_allocations\n";
  for (std::size_t node = 0; node < sizes.size(); ++node) {
    if (keys[node].starts_with('#') || keys[node].find_first_of("\r\n") != std::string::npos) {
      log::warning("the node statistics leave out {}, which their format cannot hold", quote(keys[node]));
      continue;
    }
    text += keys[node];
    for (const auto column : columns) text += fmt::format(",{}", (sizes[node].*column).count());
    text += '\n';
  }
  return text;
}

}  // namespace troupe::pipeline
