#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/errors.h"
#include "base/text.h"

namespace troupe::graph::importer {

/// Gathers what troupe lacks for a model, so that the user learns all of it at once.
class Unsupported {
 public:
  void add(const std::string& feature, std::string place) { places_[feature].push_back(std::move(place)); }

  /// A line for each, after a newline.
  std::string list() const {
    std::string lines;
    for (const auto& [feature, places] : places_) {
      lines += fmt::format("\n  {}, at {}", printable(feature), quote_all(places, 5));
    }
    return lines;
  }

  bool empty() const { return places_.empty(); }

  void refuse_if_any(std::string_view context = {}) const {
    if (!empty())
      refuse("{}troupe does not support:{}\ndocs/operators.md lists what it does.", context, list());
  }

 private:
  std::map<std::string, std::vector<std::string>> places_;
};

}  // namespace troupe::graph::importer
