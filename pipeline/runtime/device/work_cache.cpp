#include "pipeline/runtime/device/work_cache.h"

#include <algorithm>

namespace troupe::pipeline {
namespace {

/// Two steps in flight, and two rounds of evaluation.
constexpr std::size_t kept_max = 4;

/// Kept work holds its part, so no other can have that address.
bool can_stand_for(const std::shared_ptr<Work>& work, const Command& command) {
  return work->is_finished.load(std::memory_order_acquire) && work->command.part == command.part &&
         work->command.kind == command.kind && work->command.index == command.index;
}

bool come_again(const std::vector<Command>& commands) {
  const TraceContext::Kind kind = commands.front().batch->invocation->trace_context->kind;
  return kind == TraceContext::Kind::step || kind == TraceContext::Kind::evaluation;
}

}  // namespace

Works WorkCache::works_for(int stage, std::vector<Command> commands) {
  std::deque<Works>& kept = kept_[stage];
  const bool keeps = !commands.empty() && come_again(commands);
  Works works(commands.size());
  const auto found = std::ranges::find_if(
      kept, [&](const Works& old) { return std::ranges::equal(old, commands, can_stand_for); });
  if (found != kept.end()) {
    works = std::move(*found);
    kept.erase(found);
  }
  for (auto command = commands.begin(); std::shared_ptr<Work> & work : works) {
    if (work && work->is_reusable) {
      work->command = std::move(*command++);
      work->is_finished.store(false, std::memory_order_relaxed);
    } else {
      work = std::make_shared<Work>(std::move(*command++));
    }
  }
  if (keeps) kept.push_back(works);
  if (kept.size() > kept_max) kept.pop_front();
  return works;
}

}  // namespace troupe::pipeline
