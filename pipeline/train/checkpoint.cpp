#include "pipeline/train/checkpoint.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <charconv>
#include <map>
#include <system_error>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/log.h"
#include "base/text.h"
#include "io/catalog.h"
#include "io/checksum.h"
#include "pipeline/train/checkpoint_manifest.h"

// Each checkpoint is a folder such as "000007-step-120". The serial number in front gives the order, so a
// checkpoint never replaces another, even of the same step. A folder has such a name only while it is whole:
// it is written, and later emptied, under the name ".partial-checkpoint".

namespace troupe::pipeline {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view staging_name = ".partial-checkpoint";
constexpr std::string_view lock_name = ".lock";
constexpr std::string_view manifest_name = "manifest.json";
constexpr std::string_view tensors_name = "tensors.safetensors";

std::string checkpoint_name(std::int64_t serial, std::int64_t step) {
  return fmt::format("{:06}-step-{}", serial, step);
}

/// Absent for any other name, such as that of a copy that the user keeps in the folder.
std::optional<std::int64_t> serial_in(const std::string& name) {
  std::int64_t serial = 0;
  std::int64_t step = 0;
  const char* const end = name.data() + name.size();
  std::from_chars(name.data(), end, serial);
  std::from_chars(name.data() + (name.rfind('-') + 1), end, step);
  return name == checkpoint_name(serial, step) ? std::optional{serial} : std::nullopt;
}

/// By serial number, the latest first.
std::multimap<std::int64_t, fs::path, std::greater<>> checkpoints_in(const fs::path& folder,
                                                                     std::error_code& error) {
  std::multimap<std::int64_t, fs::path, std::greater<>> found;
  for (const fs::directory_entry& entry : fs::directory_iterator{folder, error}) {
    if (const auto serial = serial_in(entry.path().filename().string())) found.emplace(*serial, entry.path());
  }
  return found;
}

auto checkpoints_in(const fs::path& folder) {
  std::error_code error;
  auto found = checkpoints_in(folder, error);
  if (error) fail("cannot list {}: {}", quote(folder.string()), error.message());
  return found;
}

/// The kernel gives the lock up when its process ends, however that happens.
io::Descriptor lock_folder(const fs::path& folder) {
  std::error_code error;
  const bool made = fs::create_directories(folder, error);
  if (!error) {
    if (made) io::sync_folder(folder / "..");
    constexpr mode_t mode = 0666;
    io::Descriptor lock{::open((folder / lock_name).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, mode)};
    if (lock && ::flock(lock.number(), LOCK_EX | LOCK_NB) == 0) return lock;
    error.assign(errno, std::generic_category());
  }
  if (error == std::errc::operation_would_block) {
    refuse("another job is writing checkpoints to {}; wait for it, or choose another folder",
           quote(folder.string()));
  }
  refuse("cannot keep checkpoints in {}: {}", quote(folder.string()), error.message());
}

/// Whether its folder is there, and has no entry for one of the files. A link to nowhere is an entry.
bool lacks_a_file(const fs::path& path) {
  std::error_code ignored;
  const auto lacks = [&](std::string_view name) {
    return fs::symlink_status(path / name, ignored).type() == fs::file_type::not_found;
  };
  return fs::is_directory(path, ignored) && (lacks(manifest_name) || lacks(tensors_name));
}

/// What cannot be read may be the best checkpoint there is, on a disk that is away.
bool is_readable(const fs::path& path) {
  try {
    const io::InputFile tensors{path / tensors_name};
    read_manifest(path / manifest_name);
  } catch (const io::Unreadable&) {
    return false;
  } catch (const NewerFormat&) {
    return false;
  } catch (const Refusal&) {
    return true;  // It was read, and is damaged.
  } catch (const Error&) {
    return false;
  }
  return true;
}

/// Throws io::Unreadable, NewerFormat, or another Refusal for damage.
Checkpoint open_verified(const fs::path& path) {
  const Manifest manifest = read_manifest(path / manifest_name);
  const io::Catalog catalog = io::open_tensors(path / tensors_name);
  Checkpoint checkpoint{path, manifest.state};
  for (const auto& [name, entry] : manifest.tensors) {
    io::StoredTensor tensor = catalog.at(name);
    if (to_string(tensor.type) != entry.type) {
      refuse("{} is {}, but was written as {}", tensor.origin, to_string(tensor.type), printable(entry.type));
    }
    if (io::checksum_of(tensor) != entry.checksum) refuse("{} does not match its checksum", tensor.origin);
    checkpoint.tensors.emplace(name, std::move(tensor));
  }
  return checkpoint;
}

}  // namespace

std::optional<JobState> latest_state_in(const fs::path& folder) {
  std::error_code ignored;
  for (const auto& [serial, path] : checkpoints_in(folder, ignored)) {
    try {
      return read_manifest(path / manifest_name).state;
    } catch (const Error&) {
      continue;  // CheckpointFolder::latest reports it.
    }
  }
  return std::nullopt;
}

std::vector<fs::path> checkpoint_files(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code ignored;
  for (const auto& [serial, path] : checkpoints_in(folder, ignored))
    files.insert(files.end(), {path / manifest_name, path / tensors_name});
  return files;
}

CheckpointFolder::CheckpointFolder(fs::path path, int keep) : path_(std::move(path)), keep_(keep) {
  if (keep < 1) refuse("at least 1 checkpoint must be kept, not {}", keep);
  lock_ = lock_folder(path_);
  // Clears away what a killed job left, and shows now, not hours in, that the folder can be written.
  const Staging trial{path_ / staging_name};
}

bool CheckpointFolder::empty() const { return checkpoints_in(path_).empty(); }

std::optional<Checkpoint> CheckpointFolder::latest() {
  const auto candidates = checkpoints_in(path_);
  for (const auto& [serial, path] : candidates) {
    try {
      return open_verified(path);
    } catch (const NewerFormat&) {
      throw;
    } catch (const io::Unreadable& cause) {
      if (!lacks_a_file(path)) {
        refuse(
            "the checkpoint {} cannot be read: {}; make it readable, or move it away to go on from the one "
            "before",
            quote(path.string()), cause.what());
      }
      log::warning("skipping an incomplete checkpoint: {}", cause.what());
    } catch (const Refusal& damage) {
      log::warning("skipping a damaged checkpoint: {}", damage.what());
      damaged_.insert(path);
    }
  }
  if (candidates.empty()) return std::nullopt;
  refuse("every checkpoint in {} is damaged or incomplete; restore one, or move them away to start afresh",
         quote(path_.string()));
}

std::unique_ptr<CheckpointFolder::Draft> CheckpointFolder::begin(const JobState& state,
                                                                 const io::TensorTypes& types) {
  ensure(state.step >= 0, "a step is not negative");
  const auto others = checkpoints_in(path_);
  const std::int64_t serial = others.empty() ? 1 : others.begin()->first + 1;
  try {
    return std::make_unique<Draft>(*this, path_ / checkpoint_name(serial, state.step), state, types);
  } catch (const Refusal& refusal) {
    // The folder was accepted at the start, so this is a failure of the run, such as a full disk.
    throw Error(refusal.what());
  }
}

void CheckpointFolder::remove_surplus() {
  int kept = 0;
  for (const auto& [serial, path] : checkpoints_in(path_)) {
    if (!is_readable(path) || (!damaged_.contains(path) && ++kept <= keep_)) continue;
    std::error_code error;
    fs::rename(path, path_ / staging_name, error);
    if (!error) fs::remove_all(path_ / staging_name, error);
    if (error) log::warning("cannot remove the old checkpoint {}: {}", quote(path.string()), error.message());
  }
}

CheckpointFolder::Staging::Staging(fs::path place) : path(std::move(place)) {
  std::error_code error;
  fs::remove_all(path, error);
  if (!error) fs::create_directory(path, error);
  if (error) refuse("cannot make {}: {}", quote(path.string()), error.message());
}

CheckpointFolder::Staging::~Staging() {
  std::error_code ignored;
  if (!path.empty()) fs::remove_all(path, ignored);
}

CheckpointFolder::Draft::Draft(CheckpointFolder& folder, fs::path path, JobState state, io::TensorTypes types)
    : folder_(folder),
      path_(std::move(path)),
      state_(std::move(state)),
      types_(std::move(types)),
      staging_(folder.path_ / staging_name),
      tensors_(staging_.path / tensors_name, types_) {}

fs::path CheckpointFolder::Draft::commit() {
  tensors_.commit();
  Manifest manifest{state_};
  for (const auto& [name, type] : types_) manifest.tensors[name] = {to_string(type), tensors_.checksum(name)};
  write_manifest(staging_.path / manifest_name, manifest);

  std::error_code error;
  fs::rename(staging_.path, path_, error);
  if (error) fail("cannot write {}: {}", quote(path_.string()), error.message());
  staging_.path.clear();  // The next draft takes the name, perhaps while this one still lives.
  io::sync_folder(folder_.path_);
  folder_.remove_surplus();
  return path_;
}

}  // namespace troupe::pipeline
