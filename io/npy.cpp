#include "io/npy.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <optional>
#include <utility>

#include "base/elements.h"
#include "base/errors.h"
#include "base/shapes.h"
#include "base/text.h"
#include "io/fortran_order.h"
#include "io/sources.h"

namespace troupe::io {
namespace {

constexpr std::string_view npy_magic = "\x93NUMPY";

constexpr std::array<std::pair<std::string_view, ElementType>, 12> npy_codes{{
    {"f2", ElementType::float16},
    {"f4", ElementType::float32},
    {"f8", ElementType::float64},
    {"i1", ElementType::int8},
    {"i2", ElementType::int16},
    {"i4", ElementType::int32},
    {"i8", ElementType::int64},
    {"u1", ElementType::uint8},
    {"u2", ElementType::uint16},
    {"u4", ElementType::uint32},
    {"u8", ElementType::uint64},
    {"b1", ElementType::boolean},
}};

struct NpyHeader {
  TensorType type;
  bool big_endian = false;
  bool fortran_order = false;
  std::size_t size = 0;
};

/// Reads the few Python literals that a header is made of.
class PythonLiterals {
 public:
  explicit PythonLiterals(std::string_view text) : rest_(text) {}

  bool take(std::string_view token) {
    rest_ = trim(rest_);
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!take(token)) damaged();
  }

  /// Calls `item` for each entry between the brackets.
  template <class Item>
  void sequence(std::string_view opening, std::string_view closing, Item item) {
    expect(opening);
    while (!take(closing)) {
      item();
      if (!take(",")) return expect(closing);
    }
  }

  std::string_view string() {
    const bool double_quoted = take("\"");
    if (!double_quoted) expect("'");
    const std::string_view text = rest_.substr(0, rest_.find(double_quoted ? '"' : '\''));
    rest_.remove_prefix(text.size());
    expect(double_quoted ? "\"" : "'");
    return text;
  }

  bool boolean() {
    if (take("True")) return true;
    expect("False");
    return false;
  }

  std::int64_t integer() {
    rest_ = trim(rest_);
    std::int64_t number = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), number);
    if (error == std::errc::result_out_of_range) refuse("its shape is too large");
    if (error != std::errc{}) damaged();
    rest_.remove_prefix(end - rest_.data());
    take("L");  // Python 2 wrote it.
    return number;
  }

  [[noreturn]] void damaged() const { refuse("its header is damaged before {}", quote(rest_.substr(0, 16))); }

 private:
  std::string_view rest_;
};

ElementType element_type_from_npy(std::string_view description) {
  const std::string_view code = description.substr(description.find_first_of("<>|=") == 0 ? 1 : 0);
  for (const auto& [known, element] : npy_codes) {
    if (code == known) return element;
  }
  if (code.starts_with('O')) {
    refuse(
        "it holds pickled Python objects, which are never loaded; save an array of numbers, with its rows "
        "padded to one length");
  }
  if (code.starts_with('U') || code.starts_with('S')) refuse("it holds text, not numbers");
  if (code == "V2") refuse("NumPy did not record its element type; save bfloat16 in a .safetensors file");
  refuse("its element type {} is not supported; save floats, integers or booleans", quote(description));
}

NpyHeader parse_npy_dictionary(std::string_view text) {
  PythonLiterals literals{text};
  std::optional<std::string_view> description;
  std::optional<bool> fortran_order;
  std::optional<Shape> shape;
  literals.sequence("{", "}", [&] {
    const std::string_view key = literals.string();
    literals.expect(":");
    if (key == "descr") {
      if (literals.take("[")) refuse("it is a structured array; save each field as an array of its own");
      description = literals.string();
    } else if (key == "fortran_order") {
      fortran_order = literals.boolean();
    } else if (key == "shape") {
      shape.emplace();
      literals.sequence("(", ")", [&] { shape->push_back(literals.integer()); });
    } else {
      literals.damaged();
    }
  });
  if (!description || !fortran_order || !shape) refuse("its header lacks the element type, order or shape");
  return {{element_type_from_npy(*description), *shape}, description->starts_with('>'), *fortran_order};
}

NpyHeader parse_npy_header(std::string_view start, std::size_t file_size) {
  if (start.empty()) refuse("it is empty");
  if (start.starts_with("PK"))
    refuse("it is a ZIP archive, not an .npy file; if NumPy wrote it, name it .npz");
  if (!start.starts_with(npy_magic.substr(0, start.size()))) refuse("it is not an .npy file");
  constexpr std::size_t length_offset = 8;
  if (start.size() < length_offset) refuse("it is truncated within its header");
  const int version = static_cast<std::uint8_t>(start[npy_magic.size()]);
  if (version < 1 || version > 3) refuse("it has version {} of the .npy format; 1 to 3 are known", version);

  const std::size_t length_bytes = version == 1 ? 2 : 4;
  const std::size_t length = number_in(start.substr(length_offset, length_bytes));
  const std::size_t size = length_offset + length_bytes + length;
  if (size > file_size) refuse("it is truncated within its header");
  if (size > start.size()) refuse("its header of {} bytes is too long for an array of numbers", size);
  NpyHeader header = parse_npy_dictionary(start.substr(size - length, length));
  header.size = size;
  if (const std::size_t needed = header.type.bytes().count(); needed > file_size - size) {
    refuse("it is truncated: {} takes {} bytes, but there are {}", to_string(header.type), needed,
           file_size - size);
  }
  return header;
}

}  // namespace

StoredTensor read_npy(std::string_view start, std::size_t size, memory::ByteSource contents,
                      std::string origin) {
  NpyHeader header;
  try {
    header = parse_npy_header(start, size);
  } catch (const Refusal& refusal) {
    refuse("{}: {}", origin, refusal.what());
  }
  memory::ByteSource read = [contents = std::move(contents), skipped = header.size](
                                std::size_t offset, std::span<std::byte> part) {
    contents(skipped + offset, part);
  };
  if (header.big_endian) read = byte_swapped(std::move(read), byte_width(header.type.element));
  if (header.fortran_order) read = from_fortran_order(header.type, std::move(read));
  return with_clean_booleans({header.type, std::move(read), std::move(origin)});
}

StoredTensor open_npy(const std::filesystem::path& path) {
  const auto file = std::make_shared<const InputFile>(path);
  return read_npy(file->read_string(0, std::min(file->size(), npy_header_bytes_max)), file->size(),
                  file_source(file, 0), quote(path.string()));
}

std::string npy_header(const TensorType& type) {
  const auto code = std::ranges::find(npy_codes, type.element, &decltype(npy_codes)::value_type::second);
  ensure(code != npy_codes.end(), "NumPy has the element type");
  std::string dictionary = fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
                                       byte_width(type.element) == 1 ? '|' : '<', code->first,
                                       fmt::join(type.shape, ", "), type.shape.size() == 1 ? "," : "");

  constexpr std::size_t preamble = 10;
  constexpr std::size_t alignment = 64;
  dictionary.resize(divide_up(preamble + dictionary.size() + 1, alignment) * alignment - preamble, ' ');
  dictionary.back() = '\n';
  std::string header{npy_magic};
  append_number(header, 1, 2);  // Version 1.0.
  append_number(header, dictionary.size(), 2);
  return header + dictionary;
}

Frame frame_npy(std::span<FramedTensor> tensors) {
  std::string header = npy_header(tensors.front().type);
  tensors.front().offset = header.size();
  return {{0, std::move(header)}};
}

}  // namespace troupe::io
