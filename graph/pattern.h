#pragma once

#include <fnmatch.h>

#include <string>

namespace troupe::graph {

/// Whether a user's glob matches a name. A name matches itself, even if it holds brackets.
inline bool pattern_matches(const std::string& pattern, const std::string& name) {
  return name == pattern || (pattern.find_first_of("*?[\\") != std::string::npos &&
                             fnmatch(pattern.c_str(), name.c_str(), 0) == 0);
}

}  // namespace troupe::graph
