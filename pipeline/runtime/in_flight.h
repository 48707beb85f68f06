#pragma once

#include <map>

#include "pipeline/runtime/device/command.h"

namespace troupe::pipeline {

/// An invocation for the scheduler. Each AdmissionPolicy derives its own, which says what to run for it.
struct Submission : Immovable {
  explicit Submission(std::shared_ptr<Invocation> submitted) : invocation(std::move(submitted)) {}
  virtual ~Submission() = default;

  std::shared_ptr<Invocation> invocation;
};

/// A submission that the scheduler has taken. It finishes the invocation once the queue and its last batch
/// let go.
struct ActiveInvocation : Immovable {
  explicit ActiveInvocation(std::shared_ptr<Submission> taken) : submission(std::move(taken)) {}
  ~ActiveInvocation() {
    invocation().lifetime.reset();
    invocation().finish(cause ? cause : invocation().error());
  }

  Invocation& invocation() const { return *submission->invocation; }

  std::shared_ptr<Submission> submission;
  std::exception_ptr
      cause;  ///< The pipeline's failure, which may have made the invocation's own out of garbage.
  bool was_seen_failed = false;
};

/// What the workers have been given and have not finished: some batches, or one barrier. Each has a number.
class InFlight : Immovable {
 public:
  /// `completed` gets the number of each that finishes, on any thread.
  explicit InFlight(actors::Address<std::uint64_t> completed) : completed_(std::move(completed)) {}

  bool empty() const { return batches_.empty() && !barrier_; }
  int batch_count() const { return static_cast<int>(batches_.size()); }
  const std::optional<std::uint64_t>& barrier() const { return barrier_; }

  /// The number that the next batch gets.
  std::uint64_t next_number() const { return next_number_; }
  bool has(std::uint64_t number) const { return batches_.contains(number); }

  std::shared_ptr<const InFlightBatch> add_batch(std::shared_ptr<ActiveInvocation> invocation,
                                                 int fault_index);
  actors::Completion add_barrier();

  /// Returns whether it was still there.
  bool remove(std::uint64_t number);

  /// Their batches go on, but compute no more.
  void fail_invocations(const std::exception_ptr& error) const;

  /// Ends the invocations now, since nothing can be counted on to come back.
  void abandon(const std::exception_ptr& cause);

  /// The error of an invocation that had failed at the last call too.
  std::exception_ptr lasting_failure() const;

 private:
  actors::Completion next_completion();

  actors::Address<std::uint64_t> completed_;
  std::map<std::uint64_t, std::shared_ptr<ActiveInvocation>> batches_;
  std::optional<std::uint64_t> barrier_;
  std::uint64_t next_number_ = 0;
};

}  // namespace troupe::pipeline
