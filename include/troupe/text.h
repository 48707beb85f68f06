#pragma once

#include <string>
#include <string_view>

namespace troupe {

/// A user's text with its control characters escaped, so that it cannot steer a terminal or break a table.
/// The names in troupe's own messages are so already.
std::string printable(std::string_view text);

/// `printable`, in double quotes.
std::string quote(std::string_view text);

}  // namespace troupe
