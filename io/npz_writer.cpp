// The records are those of PKWARE's APPNOTE.TXT, section 4.3. libzip cannot write them here, since it takes
// each member whole and in turn. Every size and offset has its ZIP64 form, so small files test what large
// ones use.

#include <initializer_list>

#include "base/errors.h"
#include "base/text.h"
#include "io/checksum.h"
#include "io/npy.h"
#include "io/npz.h"

namespace troupe::io {
namespace {

constexpr std::uint64_t see_zip64 = ~std::uint64_t{0};
constexpr std::uint64_t zip64_version = 45;
constexpr std::uint64_t made_on_unix = 3U << 8U | zip64_version;

struct ZipField {
  std::uint64_t number;
  int width;
};

std::string packed(std::initializer_list<ZipField> fields) {
  std::string bytes;
  for (const auto [number, width] : fields) append_number(bytes, number, width);
  return bytes;
}

struct ZipEntry {
  std::string name;
  std::size_t offset;
  std::size_t size;
  std::uint32_t checksum;
};

/// What the local and the central header have in common.
std::string entry_fields(const ZipEntry& entry, std::size_t extra_bytes) {
  constexpr std::uint64_t utf8_name = 1U << 11U;
  constexpr std::uint64_t uncompressed = 0;
  constexpr std::uint64_t start_of_1980 = 0x0021'0000;  // As NumPy's, so that equal tensors give equal files.
  return packed({{zip64_version, 2},
                 {utf8_name, 2},
                 {uncompressed, 2},
                 {start_of_1980, 4},
                 {entry.checksum, 4},
                 {see_zip64, 4},
                 {see_zip64, 4},
                 {entry.name.size(), 2},
                 {extra_bytes, 2}});
}

std::string zip64_extra(std::initializer_list<std::uint64_t> numbers) {
  std::string extra = packed({{1, 2}, {8 * numbers.size(), 2}});
  for (const std::uint64_t number : numbers) append_number(extra, number, 8);
  return extra;
}

std::string local_header(const ZipEntry& entry) {
  const std::string extra = zip64_extra({entry.size, entry.size});
  return "PK\3\4" + entry_fields(entry, extra.size()) + entry.name + extra;
}

std::string central_header(const ZipEntry& entry) {
  constexpr std::uint64_t readable_file = 0100644U << 16U;
  constexpr ZipField comment_disk_and_text_flag{0, 6};
  const std::string extra = zip64_extra({entry.size, entry.size, entry.offset});
  return "PK\1\2" + packed({{made_on_unix, 2}}) + entry_fields(entry, extra.size()) +
         packed({comment_disk_and_text_flag, {readable_file, 4}, {see_zip64, 4}}) + entry.name + extra;
}

std::string end_records(std::size_t count, std::size_t directory_offset, std::size_t directory_bytes) {
  constexpr ZipField first_disk{0, 4};
  constexpr ZipField no_comment{0, 2};
  const std::string summary = packed({{made_on_unix, 2},
                                      {zip64_version, 2},
                                      first_disk,
                                      first_disk,
                                      {count, 8},
                                      {count, 8},
                                      {directory_bytes, 8},
                                      {directory_offset, 8}});
  const std::string zip64_end = "PK\6\6" + packed({{summary.size(), 8}}) + summary;
  const std::string locator =
      "PK\6\7" + packed({first_disk, {directory_offset + directory_bytes, 8}, {1, 4}});
  return zip64_end + locator + "PK\5\6" + packed({first_disk, {see_zip64, 4}, {see_zip64, 8}, no_comment});
}

}  // namespace

Frame frame_npz(std::span<FramedTensor> tensors) {
  // NumPy knows an archive by how it starts, and one with no member must start with the classic end record.
  if (tensors.empty()) return {{0, "PK\5\6" + std::string(18, '\0')}};
  Frame frame;
  std::string directory;
  std::size_t offset = 0;
  for (FramedTensor& tensor : tensors) {
    const std::string header = npy_header(tensor.type);
    const std::size_t bytes = tensor.type.bytes().count();
    const ZipEntry entry{tensor.name + ".npy", offset, header.size() + bytes,
                         joined_checksum(checksum_of(header), tensor.checksum, bytes)};
    if (entry.name.size() > UINT16_MAX)
      refuse("the name {}... is too long", quote(tensor.name.substr(0, 40)));
    frame.push_back({offset, local_header(entry) + header});
    directory += central_header(entry);
    tensor.offset = offset + frame.back().bytes.size();
    offset = tensor.offset + bytes;
  }
  frame.push_back({offset, directory + end_records(tensors.size(), offset, directory.size())});
  return frame;
}

}  // namespace troupe::io
