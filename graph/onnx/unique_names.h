#pragma once

#include <string>
#include <unordered_map>

namespace troupe::graph::importer {

/// Numbers the names that repeat: "relu", "relu#2".
class UniqueNames {
 public:
  std::string take(const std::string& wanted) {
    const int count = ++counts_[wanted];
    return count == 1 ? wanted : take(wanted + '#' + std::to_string(count));
  }

 private:
  std::unordered_map<std::string, int> counts_;
};

}  // namespace troupe::graph::importer
