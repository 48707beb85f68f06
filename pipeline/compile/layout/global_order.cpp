#include "pipeline/compile/layout/global_order.h"

#include <limits>
#include <map>
#include <numeric>
#include <ranges>
#include <utility>

#include "kernels/routine.h"
#include "memory/placement.h"
#include "pipeline/schedule/simulator.h"

namespace troupe::pipeline {
namespace {

using Entry = GlobalOrder::Entry;

/// Puts tasks in the order in which they are predicted to start, and transfers in which their senders end.
class Sequencer {
 public:
  Sequencer(const Plan& plan, const std::vector<Part>& parts)
      : plan_(plan), parts_(parts), first_(plan.devices.size()), latest_(plan.devices.size()) {}

  void add_task(int part, int index, double start, double end) {
    groups_.emplace_back();
    for (; !is_in_swap_ && !unsent_.empty() && unsent_.begin()->first <= start;
         unsent_.erase(unsent_.begin())) {
      groups_.back().transfers.push_back(unsent_.begin()->second);
    }
    groups_.back().task = {part, {Item::Kind::task, index}};

    const Task& task = parts_[part].program->tasks[index];
    const int rank = plan_.rank_of(task.stage);
    const std::size_t here = groups_.size() - 1;
    if (!first_[rank]) first_[rank] = here;
    // An input travels while the device's previous task runs. The update's settings travel at the start,
    // where they hold up neither this step nor the next.
    const std::size_t fed = task.pass ? latest_[rank].value_or(here) : *first_[rank];
    if (task.feed) groups_[fed].transfers.push_back({part, {Item::Kind::transfer, *task.feed}});
    latest_[rank] = here;
    for (const int send : task.sends) unsent_.emplace(end, Entry{part, {Item::Kind::transfer, send}});
    is_in_swap_ = !task.sends.empty() && parts_[part].program->transfers[task.sends.back()].starts_swap;
  }

  std::vector<Entry> finish() const {
    std::vector<Entry> entries;
    for (const Group& group : groups_) {
      entries.insert(entries.end(), group.transfers.begin(), group.transfers.end());
      entries.push_back(group.task);
    }
    for (const auto& [time, entry] : unsent_) entries.push_back(entry);
    return entries;
  }

 private:
  struct Group {
    std::vector<Entry> transfers;
    Entry task;
  };

  const Plan& plan_;
  const std::vector<Part>& parts_;
  std::vector<Group> groups_;
  std::multimap<double, Entry> unsent_;
  bool is_in_swap_ = false;                        ///< The next task sends the other half.
  std::vector<std::optional<std::size_t>> first_;  ///< By device: the group of its first task.
  std::vector<std::optional<std::size_t>> latest_;
};

/// The blocks of one device, on a clock that counts its tasks' ticks. Until they are placed, the parts'
/// offsets hold each block's number in its device's list, from 1.
class Lifetimes {
 public:
  void run(Part& part, const Task& task) {
    task_start_ = std::exchange(now_, now_ + task.tick_count);
    for (const std::size_t sent : sending_) lifetimes_[sent].last = now_ - 1;
    sending_.clear();
    touch(part, task.scratch, task_start_, now_ - 1);
    for (const auto& [block, ticks] : task.ticks_of_block)
      touch(part, block, task_start_ + ticks.first, task_start_ + ticks.second);
  }

  // A message shares no memory with the task before its receive or the task after its send, so it can overlap
  // them.

  void send(Part& part, const Transfer::Piece& piece) {
    if (piece.source.space == Location::Space::block)
      sending_.push_back(touch(part, piece.source.index, now_ - 1, now_ - 1));
  }

  void receive(Part& part, const Transfer::Piece& piece) {
    if (piece.destination.space == Location::Space::block)
      touch(part, piece.destination.index, task_start_, now_ - 1);
  }

  /// Fills in the parts' offsets, and gives the arena's size, by what it holds when it is fullest.
  memory::Footprint place(memory::Search search) const {
    const memory::Placement placement = memory::place(lifetimes_, 0, search);
    std::vector<std::int64_t> live(now_ + 1);
    for (const auto& [size, first, last] : lifetimes_) {
      live[first] += static_cast<std::int64_t>(size.count());
      live[last + 1] -= static_cast<std::int64_t>(size.count());
    }
    std::partial_sum(live.begin(), live.end(), live.begin());
    const std::int64_t peak = std::ranges::max_element(live) - live.begin();

    memory::Footprint fullest;
    for (std::size_t index = 0; const auto& [part, block] : blocks_) {
      const memory::Lifetime& lifetime = lifetimes_[index];
      part->offsets[block] = placement.offsets[index++];
      if (lifetime.first <= peak && peak <= lifetime.last)
        fullest[part->program->blocks[block].use] += lifetime.size;
    }
    fullest[memory::Use::workspace] += placement.total - fullest.total();
    return fullest;
  }

 private:
  std::size_t touch(Part& part, int block, std::int64_t first, std::int64_t last) {
    Bytes& number = part.offsets[block];
    if (number == Bytes{}) {
      blocks_.emplace_back(&part, block);
      lifetimes_.push_back({memory::aligned(part.program->blocks[block].size), first, last});
      number = Bytes{lifetimes_.size()};
    }
    memory::Lifetime& lifetime = lifetimes_[number.count() - 1];
    lifetime.first = std::min(lifetime.first, first);
    lifetime.last = std::max(lifetime.last, last);
    return number.count() - 1;
  }

  std::int64_t task_start_ = 0;
  std::int64_t now_ = 1;
  std::vector<memory::Lifetime> lifetimes_;
  std::vector<std::pair<Part*, int>> blocks_;  ///< Of each lifetime: the part and the block.
  std::vector<std::size_t> sending_;
};

/// The times by which transfers are put in order. An order made for a slow stage or link makes all others
/// wait as if it were slow, while one made for even stages and quick links costs little if they are not.
Costs ordering_costs(std::span<const SharedProgram> programs, const Plan& plan) {
  const auto is_unknown = [](const Instruction& instruction) {
    return instruction.call.routine && instruction.call.routine->operations == 0;
  };
  if (std::ranges::any_of(
          programs.front()->tasks | std::views::transform(&Task::instructions) | std::views::join,
          is_unknown))
    return even_costs(plan.schedule.rank_of_stage);
  Costs costs = costs_of(programs, plan);
  costs.hop = std::min(costs.hop, std::ranges::max(costs.stages, {}, &StageCosts::forward).forward / 2);
  return costs;
}

void place_blocks(GlobalOrder& global_order, const Plan& plan, memory::Search search) {
  for (Part& part : global_order.parts) part.offsets.resize(part.program->blocks.size());
  std::vector<Lifetimes> devices(plan.devices.size());
  follow(global_order, plan, devices);
  for (const Lifetimes& device : devices) global_order.arenas.push_back(device.place(search));
}

}  // namespace

Costs costs_of(const Program& program, const Plan& plan) {
  Costs costs{.stages = std::vector<StageCosts>(plan.stage_count(), {0, 0, 0, 0, 0})};
  for (const Task& task : program.tasks) {
    const Speed speed = plan.speed_of(task.stage);
    StageCosts& stage = costs.stages[task.stage];
    double& seconds = task.pass == Pass::forward           ? stage.forward
                      : task.pass == Pass::weight_gradient ? stage.weight_gradient
                                                           : stage.input_gradient;
    seconds += speed.seconds(task.cost) + speed.launch_seconds;
    for (const int send : task.sends) {
      costs.hop = std::max(costs.hop, speed.transfer_seconds(program.transfers[send].size()));
    }
    for (const int index : task.blocks_read) {
      const Block& block = program.blocks[index];
      if (task.pass != Pass::weight_gradient || block.use != memory::Use::activations) continue;
      stage.kept_for_weights += static_cast<double>(block.size.count());
    }
    if (task.pass != Pass::forward) continue;
    std::set<int> touched = task.blocks_read;
    touched.insert(task.blocks_written.begin(), task.blocks_written.end());
    for (const int index : touched) {
      const Block& block = program.blocks[index];
      if (block.use == memory::Use::activations) stage.activations += static_cast<double>(block.size.count());
    }
  }
  return costs;
}

Costs costs_of(std::span<const SharedProgram> programs, const Plan& plan) {
  Costs all = costs_of(*programs.front(), plan);
  for (int last_stage = programs.front()->last_stage(); const SharedProgram& program : programs) {
    if (std::exchange(last_stage, program->last_stage()) == program->last_stage()) continue;
    const Costs own = costs_of(*program, plan);
    for (int stage = program->first_stage(); stage <= last_stage; ++stage)
      all.stages[stage] = own.stages[stage];
    all.hop = std::max(all.hop, own.hop);
  }
  return all;
}

GlobalOrder make_global_order(const Plan& plan, const Schedule& schedule,
                              const std::vector<SharedProgram>& programs, const SharedProgram& update,
                              memory::Search search) {
  GlobalOrder global_order;
  for (const SharedProgram& program : programs)
    global_order.parts.push_back({program, std::ssize(global_order.parts)});
  if (update) global_order.parts.push_back({update});

  const Costs costs = ordering_costs(programs, plan);
  const Timeline timeline = simulate(schedule, costs);
  Sequencer sequencer{plan, global_order.parts};
  std::vector<std::size_t> done(plan.devices.size());
  // No pass waits for a device's buckets, so they can go last, and take turns with the update's tasks.
  std::multimap<int, std::pair<int, int>, std::greater<>> by_bucket;
  for (const Action& action : pipeline::global_order(schedule, costs)) {
    const int rank = plan.rank_of(action.stage);
    const TimedAction& timed = timeline.actions[rank][done[rank]++];
    const Program& program = *programs[action.micro_batch];
    for (bool is_divided = false; const int task : program.tasks_of(action.stage, action.pass)) {
      const int bucket = program.tasks[task].bucket;
      is_divided = is_divided || bucket > 0;
      if (is_divided) {
        by_bucket.emplace(bucket, std::pair{action.micro_batch, task});
      } else {
        sequencer.add_task(action.micro_batch, task, timed.start, timed.end);
      }
    }
  }
  for (int index = 0; update && index < std::ssize(update->tasks); ++index)
    by_bucket.emplace(update->tasks[index].bucket, std::pair{static_cast<int>(programs.size()), index});
  constexpr double at_the_end = std::numeric_limits<double>::infinity();
  for (const auto& [part, task] : by_bucket | std::views::values)
    sequencer.add_task(part, task, at_the_end, at_the_end);
  global_order.entries = sequencer.finish();
  place_blocks(global_order, plan, search);
  return global_order;
}

}  // namespace troupe::pipeline
