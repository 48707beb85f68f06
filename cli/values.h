#pragma once

#include <fmt/core.h>

#include "troupe/troupe.h"

// From the text of a flag to what the library takes. Each throws Refusal, naming the flag.
namespace troupe::cli {

template <class... Values>
[[noreturn]] void reject(fmt::format_string<Values...> format, Values&&... values) {
  throw Refusal{fmt::format(format, std::forward<Values>(values)...)};
}

using Texts = std::vector<std::string>;

/// Each is NAME=VALUE.
std::map<std::string, std::string> parse_scalars(const Texts& texts);

/// Each is NAME=8x128.
Shapes parse_shapes(std::string_view flag, const Texts& texts);

/// Each is PATTERN=ROW or PATTERN=none.
std::vector<PaddingRow> parse_padding_rows(const Texts& texts);

/// "cross-entropy", "bce", "mse" or "output:NAME".
void parse_loss(const std::string& text, TrainingOptions& training);

/// Numbers of 0 or more, between commas.
std::vector<double> parse_amounts(std::string_view flag, const std::string& list);

std::array<double, 2> parse_betas(std::string_view flag, const std::string& list);

/// PATTERN:lr=0.01:weight-decay=0, and so on.
ParameterGroup parse_group(const std::string& text);

SimulationOptions::Costs parse_costs(const std::string& list);

}  // namespace troupe::cli
