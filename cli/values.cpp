#include "values.h"

#include <CLI/CLI.hpp>

#include <charconv>
#include <cmath>

#include "troupe/text.h"

namespace troupe::cli {
namespace {

/// Gives nothing unless all of the text is a number of 0 or more.
template <class Number>
std::optional<Number> amount_in(std::string_view text) {
  Number number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const bool is_valid = error == std::errc{} && end == text.data() + text.size() && std::isfinite(number);
  return is_valid && number >= 0 ? std::optional{number} : std::nullopt;
}

/// With any empty part at the end.
Texts parts_of(const std::string& text, char separator) {
  return CLI::detail::split(text + separator, separator);
}

/// Splits at the last '='.
std::pair<std::string, std::string> split_assignment(std::string_view flag, const std::string& text) {
  const std::size_t equals = text.rfind('=');
  if (equals == std::string::npos) reject("{} takes a name and '=' first, but got {}", flag, quote(text));
  return {text.substr(0, equals), text.substr(equals + 1)};
}

}  // namespace

std::map<std::string, std::string> parse_scalars(const Texts& texts) {
  std::map<std::string, std::string> scalars;
  for (const std::string& text : texts) {
    const auto [name, value] = split_assignment("--set", text);
    scalars[name] = value;
  }
  return scalars;
}

Shapes parse_shapes(std::string_view flag, const Texts& texts) {
  Shapes shapes;
  for (const std::string& text : texts) {
    const auto [name, sizes] = split_assignment(flag, text);
    Shape& shape = shapes[name] = {};
    for (const std::string& part : sizes.empty() ? Texts{} : parts_of(CLI::detail::to_lower(sizes), 'x')) {
      const std::optional<std::int64_t> size = amount_in<std::int64_t>(part);
      if (!size) reject("{} takes sizes like NAME=8x128, but got {}", flag, quote(text));
      shape.push_back(*size);
    }
  }
  return shapes;
}

std::vector<PaddingRow> parse_padding_rows(const Texts& texts) {
  std::vector<PaddingRow> rows;
  for (const std::string& text : texts) {
    const auto [pattern, row] = split_assignment("--padding-row", text);
    rows.push_back({pattern, amount_in<std::int64_t>(row)});
    if (row != "none" && !rows.back().row)
      reject("--padding-row takes a row's number or none, but got {}", quote(text));
  }
  return rows;
}

void parse_loss(const std::string& text, TrainingOptions& training) {
  using Loss = TrainingOptions::Loss;
  constexpr std::string_view prefix = "output:";
  if (text.starts_with(prefix)) {
    training.loss = Loss::output;
    training.output = text.substr(prefix.size());
  } else if (text == "cross-entropy" || text == "mse") {
    training.loss = text == "mse" ? Loss::mean_squared_error : Loss::cross_entropy;
  } else if (!text.empty()) {
    reject("--loss is cross-entropy, mse or output:NAME, not {}", quote(text));
  }
}

std::vector<double> parse_amounts(std::string_view flag, const std::string& list) {
  std::vector<double> amounts;
  for (const std::string& padded : parts_of(list, ',')) {
    const std::string text = CLI::detail::trim_copy(padded);
    const std::optional<double> amount = amount_in<double>(text);
    if (!amount) reject("{}: {} is not a number of 0 or more", flag, quote(text));
    amounts.push_back(*amount);
  }
  return amounts;
}

SimulationOptions::Costs parse_costs(const std::string& list) {
  const std::vector<double> times = parse_amounts("--costs", list);
  if (times.size() != 4) reject("--costs takes F,I,W,HOP, as in 1,1,1,0, not {}", quote(list));
  return {times[0], times[1], times[2], times[3]};
}

}  // namespace troupe::cli
