#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "troupe/text.h"

namespace troupe {

std::string_view trim(std::string_view text);
std::string lower_case(std::string_view text);

/// A text file's contents, without the UTF-8 mark that some editors put first.
std::string_view without_byte_order_mark(std::string_view text);

/// The parts between separators, empty ones included.
std::vector<std::string_view> split(std::string_view text, char separator);

/// Quoted names for a message: `"a", "b" and 3 more`.
std::string quote_all(std::span<const std::string> names, std::size_t shown_max = 12);

/// "1 row", "2 rows".
std::string counted(std::size_t count, std::string_view singular, std::string_view plural = {});

}  // namespace troupe
