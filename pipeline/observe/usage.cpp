#include "pipeline/observe/usage.h"

namespace troupe::pipeline {
namespace {

/// A block, or one of the three parts of a stage block.
struct Holding {
  enum class Portion : std::uint8_t { body, incoming, outgoing };

  const Block* block = nullptr;
  Portion portion = Portion::body;

  memory::Use use() const { return portion == Portion::body ? block->use : memory::Use::links; }

  Bytes size() const {
    const Block::MessageArea message_area = block->message_area.value_or(Block::MessageArea{});
    if (portion == Portion::body) return block->size - message_area.total();
    return portion == Portion::incoming ? message_area.incoming : message_area.outgoing;
  }

  friend auto operator<=>(const Holding&, const Holding&) = default;
};

/// When a span uses each of its holdings. A task's ticks are taken to be equally long.
std::map<Holding, Interval> holdings_of(const Span& span) {
  using enum Holding::Portion;
  const std::vector<Block>& blocks = span.program->blocks;
  std::map<Holding, Interval> holdings;
  if (span.kind == Command::Kind::run) {
    const Task& task = span.task();
    const auto at = [&](int tick) {
      return span.interval.start + (span.interval.end - span.interval.start) * tick / task.tick_count;
    };
    for (const auto& [block, ticks] : task.ticks_of_block) {
      for (const Holding::Portion portion : {body, incoming, outgoing}) {
        if (portion == body || blocks[block].message_area)
          holdings[{&blocks[block], portion}] = {at(ticks.first), at(ticks.second + 1)};
      }
    }
    holdings[{&blocks[task.scratch]}] = span.interval;
    return holdings;
  }
  const bool sends = span.kind == Command::Kind::send;
  for (const Transfer::Piece& piece : span.transfer().pieces) {
    const Location& location = sends ? piece.source : piece.destination;
    if (location.space != Location::Space::block) continue;
    const Block& block = blocks[location.index];
    holdings[{&block, !block.message_area ? body : sends ? outgoing : incoming}] = span.interval;
  }
  return holdings;
}

struct HoldingEvent {
  std::chrono::steady_clock::time_point time;
  bool is_birth = false;
  Holding holding;
};

std::vector<HoldingEvent> births_and_deaths(std::span<const Span* const> spans) {
  std::map<std::tuple<const TraceContext*, std::int64_t, Holding>, Interval> lives;
  for (const Span* span : spans) {
    for (const auto& [holding, used] : holdings_of(*span)) {
      Interval& life =
          lives.try_emplace({span->trace_context.get(), span->micro_batch, holding}, used).first->second;
      life = {std::min(life.start, used.start), std::max(life.end, used.end)};
    }
  }
  std::vector<HoldingEvent> events;
  for (const auto& [key, life] : lives) {
    const auto& holding = std::get<Holding>(key);
    if (holding.size() == Bytes{} || life.start == life.end) continue;
    events.push_back({life.start, true, holding});
    events.push_back({life.end, false, holding});
  }
  std::ranges::sort(events, {}, &HoldingEvent::time);
  return events;
}

}  // namespace

std::vector<std::vector<Level>> memory_in_use(std::span<const Span* const> spans) {
  const Plan& plan = *spans.front()->plan;
  std::set<const Program*> programs;
  std::set<StateTensor> state;
  auto start = spans.front()->interval.start;
  for (const Span* span : spans) {
    if (programs.insert(span->program.get()).second)
      state.insert(span->program->state.begin(), span->program->state.end());
    start = std::min(start, span->interval.start);
  }
  std::vector<std::vector<Level>> levels;
  for (const memory::Footprint& held :
       footprints_of(state, std::vector<memory::Footprint>(plan.devices.size()), plan))
    levels.push_back({{start, held}});
  for (const auto& [time, is_birth, holding] : births_and_deaths(spans)) {
    std::vector<Level>& own = levels[plan.rank_of(holding.block->stage)];
    if (own.back().time != time) own.push_back({time, own.back().held});
    Bytes& held = own.back().held[holding.use()];
    held = is_birth ? held + holding.size() : held - holding.size();
  }
  return levels;
}

}  // namespace troupe::pipeline
