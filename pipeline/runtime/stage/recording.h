#pragma once

#include <deque>
#include <utility>

#include "pipeline/runtime/device/command.h"
#include "pipeline/runtime/device/stream_queue.h"

namespace troupe::pipeline {

/// A command, and when it was carried out.
struct Span {
  struct Node {
    graph::Origin origin = 0;
    std::chrono::steady_clock::time_point start;  ///< It ends where the next starts.
  };

  std::shared_ptr<const TraceContext> trace_context;
  std::shared_ptr<const Plan> plan;
  SharedProgram program;
  Command::Kind kind = Command::Kind::run;
  int index = 0;  ///< Of the task or transfer.
  std::int64_t micro_batch = 0;
  Interval interval;
  std::vector<Node> nodes;

  const Task& task() const { return program->tasks[index]; }
  const Transfer& transfer() const { return program->transfers[index]; }
  trace::Label label() const { return label_of(*program, kind, index, micro_batch, *trace_context); }

  /// Whose command it was: a stage, or the caller.
  int stage() const {
    if (kind == Command::Kind::run) return task().stage;
    return kind == Command::Kind::send ? transfer().from : transfer().to;
  }
};

/// The latest spans, in the order in which they ended. Only the very latest keep their nodes.
class Recording {
 public:
  /// Enough for a step of 32 devices by 256 micro-batches, and a trace that Perfetto opens quickly.
  static constexpr std::size_t spans_max = 120'000;
  static constexpr std::size_t nodes_max = 100'000;

  void add(Span span) {
    node_count_ += spans_.emplace_back(std::move(span)).nodes.size();
    while (node_count_ > nodes_max || (spans_.size() > spans_max && bare_count_ == 0))
      node_count_ -= std::exchange(spans_[bare_count_++].nodes, {}).size();
    if (spans_.size() <= spans_max) return;
    spans_.pop_front();
    --bare_count_;
    ++dropped_count_;
  }

  const std::deque<Span>& spans() const { return spans_; }
  std::size_t dropped_count() const { return dropped_count_; }

 private:
  std::deque<Span> spans_;
  std::size_t bare_count_ = 0;  ///< The oldest, which have lost their nodes.
  std::size_t node_count_ = 0;
  std::size_t dropped_count_ = 0;
};

}  // namespace troupe::pipeline
