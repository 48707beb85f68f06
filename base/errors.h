#pragma once

#include <fmt/core.h>

#include <exception>
#include <source_location>
#include <string>
#include <string_view>
#include <utility>

#include "troupe/error.h"

namespace troupe {

/// Reports bad input. The message names the cause and, where there is one, the way out.
template <class... Arguments>
[[noreturn]] void refuse(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw Refusal(fmt::format(format, std::forward<Arguments>(arguments)...));
}

/// Reports a failure that is not the input's fault.
template <class... Arguments>
[[noreturn]] void fail(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw Error(fmt::format(format, std::forward<Arguments>(arguments)...));
}

/// Reports that a device, a link or a rank has failed.
template <class... Arguments>
[[noreturn]] void lose_device(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw DeviceLost(fmt::format(format, std::forward<Arguments>(arguments)...));
}

/// Reports a bug in troupe. It throws, because a library must not end its host's process.
[[noreturn]] void broken(std::string_view invariant,
                         std::source_location where = std::source_location::current());

inline void ensure(bool holds, std::string_view invariant,
                   std::source_location where = std::source_location::current()) {
  if (!holds) broken(invariant, where);
}

std::string message_of(const std::exception_ptr& error);

/// It may be null.
bool is_device_lost(const std::exception_ptr& error);

/// The same kind of error, reading "context: message".
std::exception_ptr with_context(const std::exception_ptr& error, std::string_view context);

}  // namespace troupe
