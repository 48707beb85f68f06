#include "troupe/precision.h"

#include <algorithm>
#include <array>

#include "base/errors.h"
#include "base/text.h"

namespace troupe {
namespace {

constexpr std::array<std::string_view, 5> precision_names{"model", "fp32", "tf32", "bf16", "fp16"};

}  // namespace

Precision parse_precision(std::string_view name) {
  const auto* found = std::ranges::find(precision_names, lower_case(name));
  if (found == precision_names.end())
    refuse("the precision is model, fp32, tf32, bf16 or fp16, not {}", quote(name));
  return static_cast<Precision>(found - precision_names.begin());
}

std::string to_string(Precision precision) {
  return std::string{precision_names.at(static_cast<std::size_t>(precision))};
}

}  // namespace troupe
