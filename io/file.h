#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "base/immovable.h"
#include "troupe/error.h"

namespace troupe::io {

/// A file's contents cannot be reached, which says nothing against them.
class Unreadable : public Refusal {
 public:
  using Refusal::Refusal;
};

/// Owns a file descriptor. A negative one stands for none.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int number() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

/// A file to read parts of, from any thread. Every error names the file.
class InputFile {
 public:
  /// Throws Unreadable unless `path` is a readable, regular file, and for a Git LFS pointer.
  explicit InputFile(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  std::size_t size() const { return size_; }

  /// Throws Refusal, calling the file truncated, unless it has `count` bytes from `offset` on.
  void require(std::size_t offset, std::size_t count) const;

  void read(std::size_t offset, std::span<std::byte> part) const;
  std::string read_string(std::size_t offset, std::size_t count) const;

 private:
  std::filesystem::path path_;
  Descriptor descriptor_;
  std::size_t size_ = 0;
};

/// A file that appears whole or not at all: until `commit`, whatever is at its path stays as it was.
/// A symbolic link is followed, and a pipe or device such as /dev/stdout is sent the contents on `commit`.
class OutputFile : Immovable {
 public:
  /// Throws Refusal if the file cannot be made, so open it before the work that fills it.
  explicit OutputFile(std::filesystem::path path);
  ~OutputFile();

  const std::filesystem::path& path() const { return path_; }

  /// Any thread may write any part, in any order. Gaps read as zeros.
  void write(std::size_t offset, std::span<const std::byte> part) const;
  void write(std::size_t offset, std::string_view text) const;

  /// Syncs the contents to the disk, and puts them in place.
  void commit();

  /// For a file that is one text.
  void commit(std::string_view contents) {
    write(0, contents);
    commit();
  }

 private:
  std::filesystem::path path_;
  std::filesystem::path target_;  ///< `path_` with links resolved; empty for a pipe or device.
  std::filesystem::path draft_;   ///< Where the contents lie meanwhile, if that place has a name.
  Descriptor descriptor_;
};

/// The one spelling of the folder entry that an OutputFile would make or replace. It is empty for a pipe or
/// device, and for a path that cannot be followed.
std::filesystem::path entry_written_by(const std::filesystem::path& path);

/// The first of "a.onnx", "a-2.onnx", "a-3.onnx" and so on that nothing has. While this lives, no other
/// UnusedPath takes it, in any process.
class UnusedPath : Immovable {
 public:
  /// Throws Refusal if the folder cannot be written.
  explicit UnusedPath(const std::filesystem::path& wanted);
  ~UnusedPath();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  std::filesystem::path claim_;
};

/// Room in the temporary folder for what is too large for memory. It has no name, so it cannot be left
/// behind.
class ScratchFile {
 public:
  ScratchFile();

  void read(std::size_t offset, std::span<std::byte> part) const;
  void write(std::size_t offset, std::span<const std::byte> part) const;

 private:
  std::filesystem::path folder_;
  Descriptor descriptor_;
};

/// A text file or pipe as UTF-8 with LF line ends, whether it was saved with a byte-order mark, as UTF-16, or
/// with CRLF or CR.
std::string read_text(const std::filesystem::path& path);

/// Writes an OutputFile in one go.
void write_file(const std::filesystem::path& path, std::string_view contents);

/// Makes the creation, renaming and removal of a folder's entries survive a power cut.
void sync_folder(const std::filesystem::path& folder);

}  // namespace troupe::io
