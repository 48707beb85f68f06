#pragma once

#include <string>
#include <vector>

namespace troupe {

/// Text in aligned columns. The first row is the heading.
class Table {
 public:
  /// One letter for each column: 'l' or 'r'.
  explicit Table(std::string alignments) : alignments_(std::move(alignments)) {}

  void add(std::vector<std::string> row) { rows_.push_back(std::move(row)); }
  std::string text() const;

 private:
  std::string alignments_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace troupe
