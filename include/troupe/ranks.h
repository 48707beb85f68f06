#pragma once

#include <exception>
#include <map>
#include <memory>
#include <string>

namespace troupe {

namespace pipeline {
class Membership;
class RankGroup;
}  // namespace pipeline

/// The processes that mpirun or srun has started, each with one of a pipeline's devices. Every one of them
/// makes a Ranks, and names it in its PipelineOptions. Rank 0 then uses a Pipeline or a Trainer as a single
/// process would, while the others call its `follow`. docs/cluster.md has the details.
class Ranks {
 public:
  /// Starts MPI, and ends it later, unless the program has started it with MPI_THREAD_MULTIPLE. Throws
  /// Refusal if the program has started it with less, or if troupe was built without MPI.
  Ranks();

  /// Waits for the other ranks to destroy theirs. It must come after the pipelines' end, and before MPI's.
  ~Ranks();

  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;

  int rank() const;  ///< In MPI_COMM_WORLD.
  int count() const;

  /// All ranks call it. Throws the same Refusal on each, naming the setting, unless all have given the same.
  void agree(std::map<std::string, std::string> settings) const;

  /// For a rank that cannot get as far as `follow`: rank 0 throws this error in its place.
  void give_up(const std::exception_ptr& error) const;

 private:
  friend class pipeline::Membership;

  std::unique_ptr<pipeline::RankGroup> group_;
};

}  // namespace troupe
