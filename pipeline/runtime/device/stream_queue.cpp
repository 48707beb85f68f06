#include "pipeline/runtime/device/stream_queue.h"

#include <algorithm>

namespace troupe::pipeline {

void Touches::record(std::span<const std::byte> bytes, std::uint64_t position) {
  if (bytes.empty()) return;
  const auto begin = reinterpret_cast<std::uintptr_t>(bytes.data());
  const std::uintptr_t end = begin + bytes.size();
  const auto first = std::ranges::lower_bound(runs_, begin, {}, &Run::address);
  const auto after = std::find_if(first, runs_.end(), [&](const Run& run) { return run.address > end; });
  const std::array replacement{Run{begin, position}, Run{end, std::prev(after)->position}};
  if (after - first == std::ssize(replacement)) {
    std::ranges::copy(replacement, first);
  } else {
    runs_.insert(runs_.erase(first, after), replacement.begin(), replacement.end());
  }
}

std::uint64_t Touches::latest(std::span<const std::byte> bytes) const {
  if (bytes.empty()) return 0;
  const auto begin = reinterpret_cast<std::uintptr_t>(bytes.data());
  std::uint64_t latest = 0;
  for (auto run = std::prev(std::ranges::upper_bound(runs_, begin, {}, &Run::address));
       run != runs_.end() && run->address < begin + bytes.size(); ++run) {
    latest = std::max(latest, run->position);
  }
  return latest;
}

void StreamQueue::begin(std::shared_ptr<Work> given, const StreamQueue& other) {
  forget_finished();
  Work& work = *works_.emplace_back(std::move(given));
  work.trace_context = work.command.batch->invocation->trace_context;
  std::uint64_t needed = 0;
  for (const auto bytes : work.accesses.reads) needed = std::max(needed, other.writes_.latest(bytes));
  for (const auto bytes : work.accesses.writes) {
    needed = std::max({needed, other.writes_.latest(bytes), other.reads_.latest(bytes)});
  }
  const TraceLevel trace_level = work.command.trace_level();
  annotated_ = trace_level.annotated;
  if (needed > awaited_) wait_for({&other.stream(), awaited_ = needed}, work.command);

  open_range(work.command, false);
  if (trace_level.timed && has_own_clock_) {
    timed_ = std::make_shared<Interval>();
    stream_->submit([this, start = &timed_->start] { stream_->stamp(*start); });
  } else if (work.finished) {
    stream_->notify([this] { started_ = std::chrono::steady_clock::now(); });
  }
}

void StreamQueue::end() {
  Work& work = *works_.back();
  if (timed_) stream_->submit([this, end = &timed_->end] { stream_->stamp(*end); });
  close_range();
  const std::uint64_t position = stream_->record().position;
  for (const auto bytes : work.accesses.reads) reads_.record(bytes, position);
  for (const auto bytes : work.accesses.writes) writes_.record(bytes, position);
  if (!work.is_reusable) work.action = {};
  if (timed_) {
    stream_->notify([this, &work, timed = std::move(timed_)] { finish(work, *timed); });
  } else {
    stream_->notify([this, &work] {
      finish(work, work.finished ? Interval{started_, std::chrono::steady_clock::now()} : Interval{});
    });
  }
}

void StreamQueue::finish(Work& work, Interval interval) {
  work.finish(interval);
  ++finished_count_;
}

void StreamQueue::wait_for(memory::Event event, const Command& command) {
  open_range(command, true);
  stream_->wait(event);
  close_range();
}

void StreamQueue::open_range(const Command& command, bool is_wait) {
  if (!annotated_) return;
  trace::Label label = command.label();
  if (is_wait) label = {"wait " + label.name, trace::Activity::wait, label.stage, label.micro_batch};
  stream_->submit([this, label = std::move(label)] { range_.emplace(label); });
}

void StreamQueue::close_range() {
  if (annotated_) stream_->submit([this] { range_.reset(); });
}

std::optional<std::string> StreamQueue::oldest_unfinished() {
  forget_finished();
  if (works_.empty()) return std::nullopt;
  const Work& work = *works_.front();
  const Command& command = work.command;
  return label_of(*command.part->program, command.kind, command.index, command.part->micro_batch,
                  *work.trace_context)
      .name;
}

void StreamQueue::forget_finished() {
  for (; forgotten_count_ < finished_count_; ++forgotten_count_) works_.pop_front();
}

}  // namespace troupe::pipeline
