#include "io/encoding.h"

#include <iconv.h>

#include <cstdint>
#include <memory>

#include "base/errors.h"
#include "base/text.h"

namespace troupe::io {
namespace {

std::optional<std::string> to_utf8(std::string_view bytes, const char* encoding) {
  iconv_t opened = ::iconv_open("UTF-8", encoding);
  if (reinterpret_cast<std::intptr_t>(opened) == -1) fail("the C library cannot read {}", encoding);
  const std::unique_ptr<void, int (*)(iconv_t)> converter{opened, ::iconv_close};

  std::string text(2 * bytes.size(), '\0');
  char* input = const_cast<char*>(bytes.data());
  char* output = text.data();
  std::size_t input_left = bytes.size();
  std::size_t output_left = text.size();
  ::iconv(converter.get(), &input, &input_left, &output, &output_left);
  if (input_left > 0) return std::nullopt;
  text.resize(text.size() - output_left);
  return text;
}

}  // namespace

bool is_utf8(std::string_view bytes) { return to_utf8(bytes, "UTF-8").has_value(); }

std::optional<std::string> plain_text(std::string_view bytes) {
  bytes = without_byte_order_mark(bytes);
  const bool wide = bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF");
  const std::optional<std::string> text = to_utf8(bytes, wide ? "UTF-16" : "UTF-8");
  if (!text || text->find('\0') != std::string::npos) return std::nullopt;

  std::string lines;
  char previous = 0;
  for (const char letter : *text) {
    if (letter != '\n' || previous != '\r') lines += letter == '\r' ? '\n' : letter;
    previous = letter;
  }
  return lines;
}

}  // namespace troupe::io
