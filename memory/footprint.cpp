#include "memory/footprint.h"

#include <fmt/core.h>

namespace troupe::memory {

std::string to_string(Use use) {
  constexpr std::array names{"weights",     "gradients", "optimizer state", "pages",
                             "activations", "links",     "workspace"};
  return names.at(static_cast<std::size_t>(use));
}

std::string to_string(const Footprint& footprint) {
  std::string parts;
  for (const Use use : all_uses) {
    if (footprint[use] == Bytes{}) continue;
    parts += fmt::format("{}{} {}", parts.empty() ? "" : ", ", to_string(use), to_string(footprint[use]));
  }
  const std::string total = to_string(footprint.total());
  return parts.empty() ? total : fmt::format("{} ({})", total, parts);
}

}  // namespace troupe::memory
