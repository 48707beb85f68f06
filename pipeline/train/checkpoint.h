#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/immovable.h"
#include "io/file.h"
#include "io/stored_tensor.h"
#include "io/tensor_writer.h"
#include "pipeline/train/batches.h"
#include "pipeline/train/loss_scale.h"
#include "troupe/precision.h"

namespace troupe::pipeline {

/// JSON values, by the names of their flags.
using JobSettings = std::map<std::string, std::string>;

/// By tensor.
using Checksums = std::map<std::string, std::uint32_t>;

/// What a job needs besides its tensors to go on exactly as it would have, on any devices.
struct JobState {
  struct Score {
    double loss = std::numeric_limits<double>::infinity();
    Checksums data;

    friend bool operator==(const Score&, const Score&) = default;
  };

  std::int64_t step = 0;           ///< How many are done.
  std::int64_t data_position = 0;  ///< In `Batches`.
  std::int64_t data_rows = 0;      ///< Batches::rows, to tell when the data has changed.
  BatchOrder order;
  int micro_batches = 1;
  int threads = 0;        ///< Of each host device; 0 if the job has none.
  std::string optimizer;  ///< The rule that the optimizer's tensors belong to, such as "adamw".
  Precision precision = Precision::model;

  // Format 1 has none of these.
  JobSettings settings;
  std::uint32_t operators = 0;  ///< graph::checksum_of_operators.
  Checksums frozen;
  Checksums data;
  bool met_bad_data = false;  ///< Then `data` covers only the rows that were used, so the rest can be mended.

  LossScale loss_scale;        ///< In fp16.
  std::optional<Score> score;  ///< Of the best.

  bool knows_its_job() const { return !settings.empty(); }

  friend bool operator==(const JobState&, const JobState&) = default;
};

/// A checkpoint whose checksums have been verified. Its tensors stay on disk.
struct Checkpoint {
  std::filesystem::path path;
  JobState state;
  io::StoredTensors tensors;
};

/// What the latest manifest in a folder says, of those that can be read. It takes no lock.
std::optional<JobState> latest_state_in(const std::filesystem::path& folder);

/// The files of all checkpoints in a folder, which need not exist.
std::vector<std::filesystem::path> checkpoint_files(const std::filesystem::path& folder);

/// A job's checkpoints. No failure or kill, at any moment, costs the last good one. One thread uses it at a
/// time.
class CheckpointFolder : Immovable {
 public:
  class Draft;

  /// Makes the folder if need be, and locks it. Throws Refusal if another job has it, or `keep` is below 1.
  CheckpointFolder(std::filesystem::path path, int keep);

  /// Whether it has no checkpoint, intact or not. Writing to one that has will push its checkpoints out.
  bool empty() const;

  /// The latest intact checkpoint, with a warning for each later, damaged one; nothing if the folder is
  /// empty. Throws Refusal if all are damaged, and on meeting one that is of a newer format or cannot be
  /// read.
  std::optional<Checkpoint> latest();

  /// Starts the next checkpoint. There is one draft at a time, and it must not outlive the folder.
  std::unique_ptr<Draft> begin(const JobState& state, const io::TensorTypes& types);

 private:
  /// Where a checkpoint's files lie until they are all there.
  struct Staging : Immovable {
    explicit Staging(std::filesystem::path place);
    ~Staging();
    std::filesystem::path path;
  };

  void remove_surplus();

  std::filesystem::path path_;
  int keep_;
  io::Descriptor lock_;
  std::set<std::filesystem::path> damaged_;  ///< They do not count towards `keep_`.
};

/// A checkpoint being written. Destroyed before `commit`, it leaves nothing behind.
class CheckpointFolder::Draft : Immovable {
 public:
  Draft(CheckpointFolder& folder, std::filesystem::path path, JobState state, io::TensorTypes types);

  /// Takes one tensor's parts, from any thread and in any order.
  memory::ByteSink sink(std::string_view name) { return tensors_.sink(name); }

  /// Syncs the checkpoint, puts it in place, and only then removes old ones. Returns its path.
  /// Throws Error unless every tensor is whole.
  std::filesystem::path commit();

 private:
  CheckpointFolder& folder_;
  std::filesystem::path path_;
  JobState state_;
  io::TensorTypes types_;
  Staging staging_;
  io::TensorWriter tensors_;
};

}  // namespace troupe::pipeline
