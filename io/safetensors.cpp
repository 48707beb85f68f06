#include "io/safetensors.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "base/elements.h"
#include "base/errors.h"
#include "base/shapes.h"
#include "base/text.h"
#include "io/sources.h"

namespace troupe::io {
namespace {

/// In the order of ElementType.
constexpr std::array<std::string_view, 13> safetensors_codes{"F32", "F16", "BF16", "F64", "I8",  "I16", "I32",
                                                             "I64", "U8",  "U16",  "U32", "U64", "BOOL"};
constexpr std::string_view metadata_key = "__metadata__";
constexpr std::size_t length_bytes = 8;

struct SafetensorsEntry {
  std::string name;
  std::string code;
  Shape shape;
  std::size_t begin = 0;  ///< Counted from the start of the file, as is `end`.
  std::size_t end = 0;
};

std::string read_header_text(const InputFile& file) {
  constexpr std::size_t header_bytes_max = 100'000'000;  // The format's own limit.
  const std::string start = file.read_string(0, length_bytes + 1);
  const std::size_t length = number_in(std::string_view{start}.substr(0, length_bytes));
  if (length > header_bytes_max || start.back() != '{') {
    refuse("{} is not a .safetensors file", quote(file.path().string()));
  }
  return file.read_string(length_bytes, length);
}

/// Absent unless `fields` has the key, and its value is a list of sizes.
std::optional<Shape> sizes_at(const nlohmann::json& fields, const char* key) {
  if (!fields.contains(key) || !fields[key].is_array()) return std::nullopt;
  Shape sizes;
  for (const nlohmann::json& size : fields[key]) {
    if (!size.is_number_unsigned() || size.get<std::uint64_t>() > INT64_MAX) return std::nullopt;
    sizes.push_back(size.get<std::int64_t>());
  }
  return sizes;
}

/// Gives the entries in the order of their data, having checked that they fill the rest of the file.
std::vector<SafetensorsEntry> read_entries(const InputFile& file) {
  const std::string source = quote(file.path().string());
  const std::string text = read_header_text(file);
  const nlohmann::json header = nlohmann::json::parse(text, nullptr, false);
  if (!header.is_object()) refuse("{} is damaged: its header is not JSON", source);

  std::size_t position = length_bytes + text.size();
  std::vector<SafetensorsEntry> entries;
  for (const auto& [name, fields] : header.get_ref<const nlohmann::json::object_t&>()) {
    if (name == metadata_key) continue;
    const std::optional<Shape> shape = sizes_at(fields, "shape");
    const Shape range = sizes_at(fields, "data_offsets").value_or(Shape{});
    if (!shape || range.size() != 2 || range[0] > range[1] || !fields.contains("dtype") ||
        !fields["dtype"].is_string()) {
      refuse("{} is damaged: {} has no valid type, shape or offsets", source, quote(name));
    }
    entries.push_back(
        {name, fields["dtype"].get<std::string>(), *shape, position + range[0], position + range[1]});
  }
  std::ranges::sort(entries, {},
                    [](const SafetensorsEntry& entry) { return std::pair{entry.begin, entry.end}; });
  for (const SafetensorsEntry& entry : entries) {
    if (entry.begin != position)
      refuse("{} is damaged: {} overlaps another tensor or follows a gap", source, quote(entry.name));
    file.require(entry.begin, entry.end - entry.begin);
    position = entry.end;
  }
  if (position != file.size()) {
    refuse("{} is damaged: it has {} after its last tensor", source, counted(file.size() - position, "byte"));
  }
  return entries;
}

TensorType checked_type(const SafetensorsEntry& entry) {
  const auto code = std::ranges::find(safetensors_codes, entry.code);
  if (code == safetensors_codes.end()) refuse("its element type {} is not supported", quote(entry.code));
  TensorType type{static_cast<ElementType>(code - safetensors_codes.begin()), entry.shape};
  if (type.bytes().count() != entry.end - entry.begin) {
    refuse("{} takes {} bytes, but there are {}", to_string(type), type.bytes().count(),
           entry.end - entry.begin);
  }
  return type;
}

StoredTensor open_entry(const std::shared_ptr<const InputFile>& file, const SafetensorsEntry& entry) {
  const std::string origin = fmt::format("{} in {}", quote(entry.name), quote(file->path().string()));
  try {
    return with_clean_booleans({checked_type(entry), file_source(file, entry.begin), origin});
  } catch (const Refusal& refusal) {
    refuse("{}: {}", origin, refusal.what());
  }
}

}  // namespace

Catalog open_safetensors(const std::filesystem::path& path) {
  const auto file = std::make_shared<const InputFile>(path);
  Catalog catalog;
  for (const SafetensorsEntry& entry : read_entries(*file)) {
    catalog.add(entry.name, std::bind_front(open_entry, file, entry), quote(path.string()));
  }
  return catalog;
}

Frame frame_safetensors(std::span<FramedTensor> tensors) {
  nlohmann::json header = nlohmann::json::object();
  std::size_t position = 0;
  // The format allows no gaps, so only putting wide elements first keeps each tensor aligned for those who
  // map it.
  for (const std::size_t width : {8, 4, 2, 1}) {
    for (FramedTensor& tensor : tensors) {
      if (byte_width(tensor.type.element) != width) continue;
      if (tensor.name == metadata_key)
        refuse("the name {} is reserved in .safetensors files", quote(tensor.name));
      tensor.offset = std::exchange(position, position + tensor.type.bytes().count());
      header[tensor.name] = {{"dtype", safetensors_codes.at(static_cast<std::size_t>(tensor.type.element))},
                             {"shape", tensor.type.shape},
                             {"data_offsets", {tensor.offset, position}}};
    }
  }
  std::string text = header.dump();
  text.resize(divide_up(text.size(), length_bytes) * length_bytes, ' ');
  for (FramedTensor& tensor : tensors) tensor.offset += length_bytes + text.size();
  std::string length;
  append_number(length, text.size(), length_bytes);
  return {{0, length + text}};
}

}  // namespace troupe::io
