#include "io/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <random>
#include <system_error>

#include "base/errors.h"
#include "base/text.h"
#include "io/encoding.h"
#include "troupe/bytes.h"

namespace troupe::io {
namespace {

namespace fs = std::filesystem;

constexpr mode_t usual_mode = 0666;  // Less the umask.
constexpr std::size_t stream_buffer_bytes = 1 << 16;

/// Throws what a system call has just left in errno.
template <class Kind>
[[noreturn]] void cannot(std::string_view act, const fs::path& path, int number = errno) {
  throw Kind(
      fmt::format("cannot {} {}: {}", act, quote(path.string()), std::generic_category().message(number)));
}

/// Repeats `transfer(done)`, a call such as read(2), until `count` bytes have moved or the file ends.
template <class Transfer>
std::size_t transfer_all(std::size_t count, std::string_view act, const fs::path& path, Transfer transfer) {
  std::size_t done = 0;
  while (done < count) {
    const ssize_t moved = transfer(done);
    if (moved == 0) break;
    if (moved < 0 && errno != EINTR) cannot<Error>(act, path);
    if (moved > 0) done += static_cast<std::size_t>(moved);
  }
  return done;
}

std::size_t read_at(const Descriptor& file, const fs::path& path, std::size_t offset,
                    std::span<std::byte> part) {
  return transfer_all(part.size(), "read", path, [&](std::size_t done) {
    return ::pread(file.number(), &part[done], part.size() - done, static_cast<off_t>(offset + done));
  });
}

void write_at(const Descriptor& file, const fs::path& path, std::size_t offset,
              std::span<const std::byte> part) {
  const std::size_t written = transfer_all(part.size(), "write", path, [&](std::size_t done) {
    return ::pwrite(file.number(), &part[done], part.size() - done, static_cast<off_t>(offset + done));
  });
  if (written < part.size()) cannot<Error>("write", path, ENOSPC);
}

Descriptor open_to_read(const fs::path& path, int flags, struct stat& status) {
  Descriptor file{::open(path.c_str(), O_RDONLY | O_CLOEXEC | flags)};
  if (!file || ::fstat(file.number(), &status) != 0) cannot<Unreadable>("open", path);
  if (S_ISDIR(status.st_mode)) throw Unreadable{quote(path.string()) + " is a folder, not a file"};
  return file;
}

void refuse_lfs_pointer(const fs::path& path, std::string_view start) {
  if (start.starts_with("version https://git-lfs.github.com/spec/")) {
    throw Unreadable{quote(path.string()) +
                     " is a Git LFS pointer, not the file itself; fetch it with `git lfs pull`"};
  }
}

fs::path unused_name_in(const fs::path& folder) {
  std::random_device random;
  return folder / fmt::format(".troupe-{:08x}{:08x}.partial", random(), random());
}

Descriptor create(const fs::path& path, mode_t mode) {
  return Descriptor{::open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, mode)};
}

fs::path temporary_folder() {
  std::error_code error;
  fs::path folder = fs::temp_directory_path(error);
  if (error) refuse("there is no temporary folder: {}; set TMPDIR", error.message());
  return folder;
}

Descriptor create_scratch(const fs::path& folder) {
  const fs::path name = unused_name_in(folder);
  Descriptor file = create(name, S_IRUSR | S_IWUSR);
  if (!file) cannot<Refusal>("make a file in the temporary folder", folder);
  ::unlink(name.c_str());
  return file;
}

/// The entry to replace, or none if the links lead through /proc to a file that is open already, as
/// /dev/stdout does.
fs::path follow_links(const fs::path& path) {
  fs::path target = fs::absolute(path);
  while (fs::is_symlink(target)) {
    const fs::path folder = fs::canonical(target.parent_path());
    if (folder.string().starts_with("/proc/")) return {};
    target = folder / fs::read_symlink(target);
  }
  return target;
}

void copy_to_stream(const Descriptor& source, const fs::path& path) {
  const Descriptor sink{::open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC)};
  if (!sink) cannot<Error>("write", path);
  std::array<std::byte, stream_buffer_bytes> buffer{};
  std::size_t offset = 0;
  while (const std::size_t count = read_at(source, path, offset, buffer)) {
    offset += count;
    transfer_all(count, "write", path,
                 [&](std::size_t done) { return ::write(sink.number(), &buffer[done], count - done); });
  }
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(number_);
}

InputFile::InputFile(fs::path path) : path_(std::move(path)) {
  struct stat status{};
  // Without O_NONBLOCK, opening a pipe that nobody writes to would wait for ever.
  descriptor_ = open_to_read(path_, O_NONBLOCK, status);
  if (!S_ISREG(status.st_mode)) {
    throw Unreadable{quote(path_.string()) + " is a pipe or device; save it as a file first"};
  }
  size_ = static_cast<std::size_t>(status.st_size);
  constexpr std::size_t pointer_bytes_max = 1024;
  if (size_ <= pointer_bytes_max) refuse_lfs_pointer(path_, read_string(0, size_));
}

void InputFile::require(std::size_t offset, std::size_t count) const {
  if (offset > size_ || count > size_ - offset) {
    refuse("{} is truncated: it has {}, but {} are expected at offset {}", quote(path_.string()),
           counted(size_, "byte"), count, offset);
  }
}

void InputFile::read(std::size_t offset, std::span<std::byte> part) const {
  require(offset, part.size());
  if (read_at(descriptor_, path_, offset, part) < part.size()) {
    refuse("{} was truncated while it was being read", quote(path_.string()));
  }
}

std::string InputFile::read_string(std::size_t offset, std::size_t count) const {
  require(offset, count);
  std::string text(count, '\0');
  read(offset, std::as_writable_bytes(std::span{text}));
  return text;
}

OutputFile::OutputFile(fs::path path) : path_(std::move(path)) {
  struct stat old{};
  const bool exists = ::stat(path_.c_str(), &old) == 0;
  if (exists ? ::access(path_.c_str(), W_OK) != 0 : errno != ENOENT) cannot<Refusal>("write", path_);
  if (!path_.has_filename() || S_ISDIR(old.st_mode)) {
    refuse("cannot write {}: that does not name a file", quote(path_.string()));
  }
  if (!exists || S_ISREG(old.st_mode)) target_ = follow_links(path_);
  if (target_.empty()) {
    descriptor_ = create_scratch(temporary_folder());
    return;
  }
  // A nameless file leaves nothing behind if the process is killed, but network file systems have none.
  descriptor_ = Descriptor{::open(target_.parent_path().c_str(), O_RDWR | O_TMPFILE | O_CLOEXEC, usual_mode)};
  if (!descriptor_) {
    draft_ = unused_name_in(target_.parent_path());
    descriptor_ = create(draft_, usual_mode);
  }
  if (!descriptor_) cannot<Refusal>("write", path_);
  if (exists) ::fchmod(descriptor_.number(), old.st_mode & ACCESSPERMS);
}

OutputFile::~OutputFile() {
  if (!draft_.empty()) ::unlink(draft_.c_str());
}

void OutputFile::write(std::size_t offset, std::span<const std::byte> part) const {
  ensure(static_cast<bool>(descriptor_), "a file is written before it is committed");
  write_at(descriptor_, path_, offset, part);
}

void OutputFile::write(std::size_t offset, std::string_view text) const {
  write(offset, std::as_bytes(std::span{text}));
}

void OutputFile::commit() {
  const Descriptor file = std::move(descriptor_);
  ensure(static_cast<bool>(file), "a file is committed once");
  if (target_.empty()) return copy_to_stream(file, path_);

  if (::fsync(file.number()) != 0) cannot<Error>("write", path_);
  if (draft_.empty()) {
    draft_ = unused_name_in(target_.parent_path());
    const std::string nameless = fmt::format("/proc/self/fd/{}", file.number());
    if (::linkat(AT_FDCWD, nameless.c_str(), AT_FDCWD, draft_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
      cannot<Error>("write", path_);
    }
  }
  if (::rename(draft_.c_str(), target_.c_str()) != 0) cannot<Error>("write", path_);
  draft_.clear();
  sync_folder(target_.parent_path());
}

fs::path entry_written_by(const fs::path& path) try {
  if (fs::is_other(fs::status(path))) return {};
  const fs::path entry = follow_links(path);
  return entry.empty() ? entry : fs::weakly_canonical(entry);
} catch (const fs::filesystem_error&) {
  return {};
}

UnusedPath::UnusedPath(const fs::path& wanted) : path_(wanted) {
  for (int number = 2;; ++number) {
    claim_ = path_.parent_path() / fmt::format(".troupe-{}.partial", path_.filename().string());
    if (create(claim_, usual_mode)) {
      std::error_code ignored;
      if (!fs::exists(fs::symlink_status(path_, ignored))) return;
      ::unlink(claim_.c_str());
    } else if (errno != EEXIST) {
      cannot<Refusal>("write", path_);
    }
    path_.replace_filename(
        fmt::format("{}-{}{}", wanted.stem().string(), number, wanted.extension().string()));
  }
}

UnusedPath::~UnusedPath() { ::unlink(claim_.c_str()); }

ScratchFile::ScratchFile() : folder_(temporary_folder()), descriptor_(create_scratch(folder_)) {}

void ScratchFile::read(std::size_t offset, std::span<std::byte> part) const {
  ensure(read_at(descriptor_, folder_, offset, part) == part.size(), "scratch is written before it is read");
}

void ScratchFile::write(std::size_t offset, std::span<const std::byte> part) const {
  write_at(descriptor_, folder_, offset, part);
}

std::string read_text(const fs::path& path) {
  constexpr Bytes text_max = 256_MiB;
  struct stat status{};
  const Descriptor file = open_to_read(path, 0, status);
  std::string bytes;
  std::array<char, stream_buffer_bytes> buffer{};
  const auto fill = [&](std::size_t done) {
    return ::read(file.number(), &buffer[done], buffer.size() - done);
  };
  while (const std::size_t count = transfer_all(buffer.size(), "read", path, fill)) {
    bytes.append(buffer.data(), count);
    if (bytes.size() > text_max.count()) {
      refuse("{} is over {}, too large for a text file", quote(path.string()), to_string(text_max));
    }
  }
  std::optional<std::string> text = plain_text(bytes);
  if (!text) refuse("{} is not UTF-8 or UTF-16 text; save it as UTF-8", quote(path.string()));
  refuse_lfs_pointer(path, *text);
  return std::move(*text);
}

void write_file(const fs::path& path, std::string_view contents) { OutputFile{path}.commit(contents); }

void sync_folder(const fs::path& folder) {
  const Descriptor entries{::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
  // EINVAL is from a file system that has no such thing as syncing a folder.
  if (!entries || (::fsync(entries.number()) != 0 && errno != EINVAL)) cannot<Error>("sync", folder);
}

}  // namespace troupe::io
