#include "pipeline/compile/layout/stage_block.h"

#include <algorithm>
#include <numeric>

#include "memory/backend.h"

namespace troupe::pipeline {
namespace {

/// Small messages leave a gap that nothing fits once they are dead, so the stack is also tried as long as the
/// largest block.
memory::Placement place_behind(std::vector<memory::Lifetime> lifetimes, std::size_t stacked_count,
                               Bytes negligible) {
  const auto place = [&] {
    return memory::place(lifetimes, stacked_count, memory::Search::quick, negligible);
  };
  memory::Placement tight = place();
  if (stacked_count == 0 || tight.total <= tight.live_max + negligible) return tight;
  const Bytes start = tight.offsets[stacked_count - 1];
  const Bytes largest = std::ranges::max(lifetimes, {}, &memory::Lifetime::size).size;
  Bytes& last = lifetimes[stacked_count - 1].size;
  if (last == Bytes{} || start + last >= largest) return tight;
  last = largest - start;
  return std::ranges::min(tight, place(), {}, &memory::Placement::total);
}

}  // namespace

void StageBlockLayout::add(Role role, const memory::Lifetime& lifetime, Location& location) {
  entries_.push_back({role, lifetime, &location});
}

Bytes StageBlockLayout::bytes_of(Role role) const {
  Bytes bytes;
  for (const Entry& entry : entries_) {
    if (entry.role == role) bytes += memory::aligned(entry.lifetime.size);
  }
  return bytes;
}

memory::Placement StageBlockLayout::place(std::initializer_list<Role> stacked) const {
  const auto turn_of = [&](std::size_t index) { return std::ranges::find(stacked, entries_[index].role); };
  std::vector<std::size_t> order(entries_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, turn_of);
  std::vector<memory::Lifetime> lifetimes(order.size());
  std::ranges::transform(order, lifetimes.begin(),
                         [&](std::size_t index) { return entries_[index].lifetime; });

  const memory::Placement sorted = place_behind(
      std::move(lifetimes), order.size() - std::ranges::count(order, stacked.end(), turn_of), negligible_);
  memory::Placement placement = sorted;
  for (std::size_t place = 0; place < order.size(); ++place)
    placement.offsets[order[place]] = sorted.offsets[place];
  return placement;
}

void StageBlockLayout::finish(int stage, std::int64_t micro_batch_count, ProgramBuilder& builder) && {
  using enum Role;
  const Bytes in = bytes_of(incoming);
  const Bytes out = bytes_of(outgoing);
  if (micro_batch_count == 1) {
    const memory::Placement anywhere = place({});
    settle(stage, {}, anywhere, anywhere, builder);
  } else if (micro_batch_count == 2) {
    // The first only leaves its outputs behind, and the second only brings its inputs early.
    settle(stage, {.beyond = std::max(in, out)}, place({outgoing}), place({incoming}), builder);
  } else {
    const memory::Placement best = std::ranges::min(place({incoming, outgoing}), place({outgoing, incoming}),
                                                    {}, &memory::Placement::total);
    settle(stage, {in, out, in + out}, best, best, builder);
  }
}

void StageBlockLayout::settle(int stage, const Block::MessageArea& message_area,
                              const memory::Placement& straight, const memory::Placement& turned,
                              ProgramBuilder& builder) const {
  const Bytes size = std::max(straight.total, turned.total);
  const Location start =
      builder.add_block({.stage = stage, .source = stage, .size = size, .message_area = message_area});
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    const auto& [role, lifetime, location] = entries_[index];
    const Bytes mirrored = size - turned.offsets[index] - memory::aligned(lifetime.size);
    *location = start + straight.offsets[index].count();
    location->shift = static_cast<std::ptrdiff_t>(mirrored.count() - location->offset);
  }
}

}  // namespace troupe::pipeline
