#include "pipeline/runtime/stage/observer.h"

#include "base/errors.h"
#include "base/text.h"

namespace troupe::pipeline {

std::string TraceContext::title() const {
  constexpr std::array kinds{"request", "step", "evaluation", "prompt", "decode"};
  return tag.empty() ? fmt::format("{} {}", kinds.at(static_cast<std::size_t>(kind)), number) : tag;
}

Observer::Observer(Observation switches)
    : switches_(std::move(switches)),
      annotates_(switches_.nvtx != Observation::Nvtx::off && trace::is_attached()) {
  if (const auto& window = switches_.capture; window && (window->first < 0 || window->last < window->first))
    refuse("the capture window from {} to {} holds nothing", window->first, window->last);
  if (switches_.dump_folder.empty()) return;
  if (switches_.dump.empty()) refuse("there is a folder for dumps, but no pattern says which nodes to dump");
  std::error_code error;
  std::filesystem::create_directories(switches_.dump_folder, error);
  if (error) refuse("cannot make the folder {}: {}", quote(switches_.dump_folder.string()), error.message());
}

actors::Completion Observer::begin(TraceContext& trace_context) {
  const std::lock_guard lock{mutex_};
  if (trace_context.kind == TraceContext::Kind::request) trace_context.number = request_count_++;
  if (trace_context.kind == TraceContext::Kind::evaluation) trace_context.number = evaluation_count_++;
  return attend(trace_context);
}

actors::Completion Observer::resume(TraceContext& trace_context) {
  const std::lock_guard lock{mutex_};
  return attend(trace_context);
}

actors::Completion Observer::attend(TraceContext& trace_context) {
  if (!enters_window(trace_context)) return nullptr;
  trace_context.trace_level = {annotates_, records(), !switches_.dump.empty()};
  if (!annotates_) return nullptr;

  if (switches_.capture && !capture_ && trace_context.kind != TraceContext::Kind::evaluation)
    capture_.emplace("capture");
  Open& open = open_[next_serial_];
  open.label = {trace_context.title(), trace::Activity::job, caller, trace_context.number};
  // A step is queued while the one before it runs, so its range waits for that one's end.
  if (trace_context.kind == TraceContext::Kind::request || trace_context.generates() || open_.size() == 1)
    open.range.emplace(open.label);
  return actors::make_completion([this, serial = next_serial_++] { end(serial); });
}

/// An evaluation goes with the step before it.
bool Observer::enters_window(const TraceContext& trace_context) {
  if (trace_context.kind != TraceContext::Kind::evaluation) latest_number_ = trace_context.number;
  const std::optional<Observation::Window>& window = switches_.capture;
  return !window || (latest_number_ >= window->first && latest_number_ <= window->last);
}

void Observer::end(std::uint64_t serial) {
  const std::lock_guard lock{mutex_};
  open_.erase(serial);
  if (!open_.empty()) {
    Open& next = open_.begin()->second;
    if (!next.range) next.range.emplace(next.label);
  } else if (switches_.capture && latest_number_ >= switches_.capture->last) {
    capture_.reset();
  }
}

std::shared_ptr<const Plan> Observer::share(const Plan& plan) {
  const std::lock_guard lock{mutex_};
  if (!plan_ || *plan_ != plan) plan_ = std::make_shared<const Plan>(plan);
  return plan_;
}

void Observer::record(Span span) {
  if (destination_) return destination_(std::move(span));
  const std::lock_guard lock{mutex_};
  recording_.add(std::move(span));
}

Recording Observer::recording() const {
  const std::lock_guard lock{mutex_};
  return recording_;
}

}  // namespace troupe::pipeline
