#pragma once

#include <fmt/core.h>

#include <string_view>
#include <utility>

namespace troupe::log {

enum class Level { info, warning };

/// Writes to the spdlog logger named "troupe", which goes to stderr unless the host program registered one.
void write(Level level, std::string_view message);

template <class... Arguments>
void info(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  write(Level::info, fmt::format(format, std::forward<Arguments>(arguments)...));
}

template <class... Arguments>
void warning(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  write(Level::warning, fmt::format(format, std::forward<Arguments>(arguments)...));
}

}  // namespace troupe::log
