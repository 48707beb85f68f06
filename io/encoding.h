#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace troupe::io {

bool is_utf8(std::string_view bytes);

/// A text file's bytes as UTF-8 with LF line ends and no byte-order mark, unless they are no UTF-8 or UTF-16.
std::optional<std::string> plain_text(std::string_view bytes);

}  // namespace troupe::io
