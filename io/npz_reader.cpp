#include <zip.h>

#include <algorithm>
#include <cstdio>
#include <mutex>
#include <system_error>
#include <utility>

#include "base/errors.h"
#include "base/text.h"
#include "io/checksum.h"
#include "io/npy.h"
#include "io/npz.h"
#include "io/sources.h"

namespace troupe::io {
namespace {

struct ZipArchive {
  std::shared_ptr<const InputFile> file;
  std::unique_ptr<zip_t, void (*)(zip_t*)> handle{nullptr, zip_discard};
  std::FILE* stream = nullptr;  ///< The handle's.
  std::mutex mutex;             ///< libzip's members share their archive's file position.
};

struct ZipMember {
  std::shared_ptr<ZipArchive> archive;
  zip_stat_t facts{};
  std::string origin;
};

/// An open member. Any thread may use it.
class ZipCursor : Immovable {
 public:
  explicit ZipCursor(ZipMember member) : member_(std::move(member)) {
    const std::lock_guard lock{member_.archive->mutex};
    zip_t* archive = member_.archive->handle.get();
    file_ = zip_fopen_index(archive, member_.facts.index, 0);
    if (file_ == nullptr) refuse("{} cannot be read: {}", member_.origin, zip_strerror(archive));
  }

  ~ZipCursor() {
    const std::lock_guard lock{member_.archive->mutex};
    zip_fclose(file_);
  }

  void read_next(std::span<std::byte> part) {
    const std::lock_guard lock{member_.archive->mutex};
    fill(part);
  }

  /// Where a member that is not compressed starts in the file, which libzip shows only by reading there.
  std::size_t find_start() && {
    const std::lock_guard lock{member_.archive->mutex};
    std::byte first{};
    fill({&first, 1});
    return ::ftello(member_.archive->stream) - 1;
  }

  /// libzip compares the checksum when a read meets the end.
  void expect_end() {
    const std::lock_guard lock{member_.archive->mutex};
    char beyond = 0;
    if (zip_fread(file_, &beyond, 1) != 0) damaged();
  }

 private:
  void fill(std::span<std::byte> part) {
    if (!part.empty() && zip_fread(file_, part.data(), part.size()) != std::ssize(part)) damaged();
  }

  [[noreturn]] void damaged() const {
    const bool explained = zip_error_code_zip(zip_file_get_error(file_)) != ZIP_ER_OK;
    refuse("{} is damaged: {}", member_.origin,
           explained ? zip_file_strerror(file_) : "its size is not as listed");
  }

  ZipMember member_;
  zip_file_t* file_ = nullptr;
};

memory::ByteSource inflated_contents(const ZipMember& member) {
  const auto inflated = std::make_shared<const ScratchFile>();
  ZipCursor cursor{member};
  copy_in_chunks(
      member.facts.size, [&](std::size_t /*offset*/, std::span<std::byte> chunk) { cursor.read_next(chunk); },
      std::bind_front(&ScratchFile::write, inflated));
  cursor.expect_end();
  return file_source(inflated);
}

/// Passes over the whole member once, after which any part of it costs one read, and threads need no turns.
memory::ByteSource verified_contents(const ZipMember& member) {
  if (member.facts.comp_method != ZIP_CM_STORE) return inflated_contents(member);
  StoredTensor contents{{ElementType::uint8, {static_cast<std::int64_t>(member.facts.size)}},
                        file_source(member.archive->file, ZipCursor{member}.find_start())};
  if (checksum_of(contents) != member.facts.crc) refuse("{} is damaged: CRC error", member.origin);
  return std::move(contents.read);
}

/// Keeps a few damaged bytes from asking for terabytes of memory.
void check_listed_size(const ZipMember& member) {
  const zip_stat_t& facts = member.facts;
  if (facts.comp_method != ZIP_CM_STORE && facts.comp_method != ZIP_CM_DEFLATE) {
    refuse("{} uses ZIP compression method {}; save it with numpy.savez or numpy.savez_compressed",
           member.origin, facts.comp_method);
  }
  constexpr std::size_t deflate_ratio_max = 1032;
  const std::size_t ratio_max = facts.comp_method == ZIP_CM_STORE ? 1 : deflate_ratio_max;
  if (facts.comp_size > member.archive->file->size() || facts.size / ratio_max > facts.comp_size) {
    refuse("{} is damaged: the archive is too small for the {} bytes that it lists", member.origin,
           facts.size);
  }
}

StoredTensor open_member(const ZipMember& member) {
  check_listed_size(member);
  std::string start(std::min(member.facts.size, npy_header_bytes_max), '\0');
  ZipCursor{member}.read_next(std::as_writable_bytes(std::span{start}));
  return read_npy(start, member.facts.size, deferred(std::bind_front(verified_contents, member)),
                  member.origin);
}

[[noreturn]] void refuse_archive(const InputFile& file, int code) {
  const std::string name = quote(file.path().string());
  const std::string start = file.read_string(0, std::min<std::size_t>(file.size(), 6));
  if (start.empty()) refuse("{} is empty", name);
  if (start.ends_with("NUMPY")) refuse("{} holds a single array, not an archive; name it .npy", name);
  if (!start.starts_with("PK")) refuse("{} is not an .npz file; write one with numpy.savez", name);
  zip_error_t error;
  zip_error_init_with_code(&error, code);
  const std::string cause =
      code == ZIP_ER_NOZIP ? "the list of arrays at its end is missing" : zip_error_strerror(&error);
  zip_error_fini(&error);
  refuse("{} is truncated or damaged: {}", name, cause);
}

std::shared_ptr<ZipArchive> open_archive(const std::filesystem::path& path) {
  auto archive = std::make_shared<ZipArchive>();
  archive->file = std::make_shared<const InputFile>(path);
  archive->stream = std::fopen(path.c_str(), "rbe");
  if (archive->stream == nullptr)
    throw Unreadable{
        fmt::format("cannot read {}: {}", quote(path.string()), std::generic_category().message(errno))};
  zip_error_t error;
  zip_error_init(&error);
  zip_source_t* source = zip_source_filep_create(archive->stream, 0, 0, &error);
  archive->handle.reset(zip_open_from_source(source, ZIP_RDONLY, &error));
  if (!archive->handle) zip_source_free(source);
  if (!archive->handle || archive->file->size() == 0)
    refuse_archive(*archive->file, zip_error_code_zip(&error));
  return archive;
}

}  // namespace

Catalog open_npz(const std::filesystem::path& path) {
  const std::shared_ptr<ZipArchive> archive = open_archive(path);
  const std::string source = quote(path.string());
  Catalog catalog;
  for (zip_int64_t index = 0; index < zip_get_num_entries(archive->handle.get(), 0); ++index) {
    ZipMember member{archive};
    if (zip_stat_index(archive->handle.get(), index, 0, &member.facts) != 0)
      refuse_archive(*archive->file, ZIP_ER_INCONS);
    constexpr std::string_view suffix = ".npy";
    std::string name = member.facts.name;
    if (name.ends_with("/data.pkl")) {
      refuse("{} holds objects pickled by torch.save, which are never loaded; use numpy.savez", source);
    }
    if (!name.ends_with(suffix)) continue;
    name.resize(name.size() - suffix.size());
    member.origin = fmt::format("{} in {}", quote(name), source);
    catalog.add(name, std::bind_front(open_member, std::move(member)), source);
  }
  return catalog;
}

}  // namespace troupe::io
