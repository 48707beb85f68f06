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
  } else if (text == "bce") {
    training.loss = Loss::binary_cross_entropy;
  } else if (!text.empty()) {
    reject("--loss is cross-entropy, bce, mse or output:NAME, not {}", quote(text));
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

std::array<double, 2> parse_betas(std::string_view flag, const std::string& list) {
  const std::vector<double> betas = parse_amounts(flag, list);
  if (betas.size() != 2) reject("{} takes two betas, as in 0.9,0.999, not {}", flag, quote(list));
  return {betas[0], betas[1]};
}

ParameterGroup parse_group(const std::string& text) {
  // From the end, since the pattern may hold colons.
  ParameterGroup group{.patterns = {text}};
  const std::map<std::string, std::optional<double>*> numbers{{"lr", &group.learning_rate},
                                                              {"weight-decay", &group.weight_decay},
                                                              {"momentum", &group.momentum},
                                                              {"eps", &group.epsilon}};
  std::string& rest = group.patterns.front();
  for (std::size_t colon = 0, sign = 0;
       (colon = rest.rfind(':')) != std::string::npos && (sign = rest.find('=', colon)) != std::string::npos;
       rest.erase(colon)) {
    const std::string key = rest.substr(colon + 1, sign - colon - 1);
    const std::string value = rest.substr(sign + 1);
    if (key == "betas") {
      group.betas = parse_betas("--group", value);
    } else if (const auto amount = amount_in<double>(value); amount && numbers.contains(key)) {
      *numbers.at(key) = amount;
    } else {
      reject("--group takes lr, weight-decay, momentum, eps and betas, each 0 or more, not {}",
             quote(rest.substr(colon + 1)));
    }
  }
  if (rest == text)
    reject("--group takes PATTERN:NAME=VALUE, as in head.*:lr=0.01:weight-decay=0, not {}", quote(text));
  return group;
}

SimulationOptions::Costs parse_costs(const std::string& list) {
  const std::vector<double> times = parse_amounts("--costs", list);
  if (times.size() != 4) reject("--costs takes F,I,W,HOP, as in 1,1,1,0, not {}", quote(list));
  return {times[0], times[1], times[2], times[3]};
}

}  // namespace troupe::cli
