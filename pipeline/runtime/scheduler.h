#pragma once

#include "pipeline/runtime/admission.h"
#include "pipeline/runtime/installed.h"
#include "pipeline/runtime/lifecycle.h"
#include "pipeline/runtime/statistics_snapshot.h"
#include "pipeline/runtime/watchdog.h"

namespace troupe::pipeline {

namespace scheduler_messages {

/// Goes over to another plan at the next step boundary, and takes the state along.
struct Replace {
  Plan plan;
  Installation installation;
  Trigger trigger;
  std::optional<std::int64_t> step;  ///< For the record. By default, the number of batches so far.

  /// If it is set, it changes a waiting invocation so that it goes on under the new plan, or returns false.
  std::function<bool(Submission&)> redirect;

  std::int64_t used_pages = 0;  ///< Those from the first on whose contents must move.
};

struct Submit {
  std::shared_ptr<Submission> submission;
};

/// Answered with each stage's report, once all that came before it is done.
struct Drain {
  std::shared_ptr<std::promise<std::vector<StageReport>>> reply;
};

/// Cancels what is unfinished, and has every device give back what it holds.
struct Stop {
  std::shared_ptr<std::promise<void>> reply;
};

struct Completed {
  std::uint64_t number = 0;  ///< See InFlight.
};

struct Failed {
  std::exception_ptr error;
};

struct WatchDevices {};

struct WatchInvocations {};

}  // namespace scheduler_messages

/// Takes invocations and barriers in the order in which they were asked for. The policy admits the
/// invocations, the life cycle says whether any are taken, and the watchdog tells a stall from slow work. An
/// error in any worker fails the pipeline: all work, present and future, ends with that error.
class Scheduler final
    : public actors::Actor<Installation, scheduler_messages::Replace, scheduler_messages::Submit,
                           stage_messages::Download, scheduler_messages::Drain, scheduler_messages::Stop,
                           scheduler_messages::Completed, scheduler_messages::Failed,
                           scheduler_messages::WatchDevices, scheduler_messages::WatchInvocations,
                           StageReport, Progress> {
 public:
  /// It carries on the counts and the rebalances of `history`.
  Scheduler(actors::Context context, std::unique_ptr<WorkerGroup> workers, Plan plan,
            std::unique_ptr<AdmissionPolicy> policy, std::chrono::duration<double> timeout,
            const Statistics& history);

  /// Any thread may call it, and it waits for nothing.
  Statistics statistics() const { return snapshot_.read(); }

  /// Ready once the pipeline has failed or closed. It is taken once.
  std::future<void> ending() { return lifecycle_.ending(); }

 private:
  using Entry = std::variant<std::shared_ptr<ActiveInvocation>, Barrier, stage_messages::Load>;

  void receive(Installation& installation) override;
  void receive(scheduler_messages::Replace& replace) override;
  void receive(scheduler_messages::Submit& submit) override;
  void receive(stage_messages::Download& download) override;
  void receive(scheduler_messages::Drain& drain) override;
  void receive(scheduler_messages::Stop& stop) override;
  void receive(scheduler_messages::Completed& completed) override;
  void receive(StageReport& report) override;

  void enqueue(Entry entry);
  void enqueue(Barriers barriers);
  void enqueue_closing();
  void abandon(Entry& entry) const;
  void abandon_queue();
  std::deque<Entry> take_redirected(const scheduler_messages::Replace& replace);

  void advance();
  bool start(const std::shared_ptr<ActiveInvocation>& invocation);
  bool start(const Barrier& barrier);
  bool start(const stage_messages::Load& load);
  void load(Installation installation);
  void publish_plan();
  void refresh_reports();
  void ask_for_reports(const actors::Completion& completion);

  // supervision.cpp has these.
  void receive(scheduler_messages::Failed& failed) override;
  void receive(scheduler_messages::WatchDevices& watch) override;
  void receive(scheduler_messages::WatchInvocations& watch) override;
  void receive(Progress& progress) override { watchdog_.note(std::move(progress)); }
  void watch();
  void note_loss(const std::exception_ptr& error);
  void fail_pipeline(std::exception_ptr error, bool logs_waits);
  void enqueue_logging_waits();

  Plan latest_plan_;  ///< The workers may not have reached it yet.
  std::unique_ptr<WorkerGroup> workers_;
  std::unique_ptr<AdmissionPolicy> policy_;
  Lifecycle lifecycle_;
  Watchdog watchdog_;
  StatisticsSnapshot snapshot_;

  std::optional<Installed> installed_;
  std::deque<Entry> queue_;
  InFlight in_flight_{[this](std::uint64_t number) { send(scheduler_messages::Completed{number}); }};
  std::chrono::steady_clock::time_point last_batch_completed_;
  bool is_watching_devices_ = false;
  bool is_watching_invocations_ = false;
  std::atomic<bool> has_loaded_ = false;  ///< A stage has begun on another tensor since the last watch.
  int awaited_report_count_ = 0;
  bool reports_are_stale_ = false;
  std::shared_ptr<std::promise<void>> stopped_;
};

}  // namespace troupe::pipeline
