#pragma once

#include <map>
#include <mutex>

#include "pipeline/runtime/stage/recording.h"
#include "troupe/observation.h"

namespace troupe::pipeline {

/// Decides how closely each invocation is followed, and keeps what is recorded. One serves a whole pipeline,
/// through every change of plan. Any thread may call it.
class Observer : Immovable {
 public:
  /// Throws Refusal for switches that contradict each other, or a folder that cannot be made.
  explicit Observer(Observation switches = {});

  const Observation& switches() const { return switches_; }

  /// Whether NVTX is on, and a profiler is there to take it.
  bool annotates() const { return annotates_; }
  bool records() const { return !switches_.trace.empty() || !switches_.html.empty(); }

  /// Numbers an invocation that is about to be queued, and sets its trace level. The invocation lasts, in
  /// NVTX, until the completion is dropped, which must be before the observer goes.
  actors::Completion begin(TraceContext& trace_context);

  /// Likewise for an invocation that rank 0 has numbered.
  actors::Completion resume(TraceContext& trace_context);

  /// One copy for all the spans of a plan, so that its address tells it from the next.
  std::shared_ptr<const Plan> share(const Plan& plan);

  /// Called before any work, so that spans go there and are not kept.
  void divert(std::function<void(Span)> destination) { destination_ = std::move(destination); }

  void record(Span span);
  Recording recording() const;

  /// True once, for a warning that every later node would repeat.
  bool is_first_warning() { return !has_warned_.exchange(true); }

 private:
  struct Open {
    trace::Label label;
    std::optional<trace::Lifetime> range;
  };

  actors::Completion attend(TraceContext& trace_context);
  bool enters_window(const TraceContext& trace_context);
  void end(std::uint64_t serial);

  Observation switches_;
  bool annotates_;
  std::function<void(Span)> destination_;
  std::atomic<bool> has_warned_ = false;

  mutable std::mutex mutex_;
  Recording recording_;
  std::shared_ptr<const Plan> plan_;
  std::int64_t request_count_ = 0;
  std::int64_t evaluation_count_ = 0;
  std::int64_t latest_number_ = 0;  ///< Of a step or request.
  std::optional<trace::Lifetime> capture_;
  std::map<std::uint64_t, Open> open_;  ///< The annotated invocations, by serial.
  std::uint64_t next_serial_ = 0;
};

}  // namespace troupe::pipeline
