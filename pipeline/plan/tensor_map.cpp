#include "pipeline/plan/tensor_map.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "kernels/contracts.h"

namespace troupe::pipeline {
namespace {

using Role = TensorMap::Entry::Role;

/// The latest entries in a block, by offset.
using Written = std::map<std::size_t, std::size_t>;

/// Then the input's entry stands for both.
bool overwrites_an_input(const Instruction& instruction) {
  const Location& output = instruction.output;
  return std::ranges::any_of(instruction.inputs, [&](const Location& input) {
    return input.space == output.space && input.index == output.index && input.offset == output.offset;
  });
}

/// Follows one device through a global order.
class TensorMapper {
 public:
  explicit TensorMapper(const Device& device) : device_(device) {}

  void run(const Part& part, const Task& task) {
    task_start_ = map_.step_count;
    map_.step_count += std::max<std::int64_t>(std::ssize(task.instructions), 1);
    for (const std::size_t entry : std::exchange(in_transit_, {}))
      map_.entries[entry].last_step = map_.step_count - 1;

    std::int64_t step = task_start_;
    write(part, {Location::Space::block, task.scratch},
          {.role = Role::literals, .pass = task.pass, .size = Bytes{task.literals.size()}}, step);
    for (const Instruction& instruction : task.instructions) {
      for (std::size_t input = 0; input < instruction.inputs.size(); ++input)
        read(part, instruction.inputs[input], reach_of(instruction.call.inputs[input]), step);
      const Bytes workspace = kernels::workspace_bytes(device_, instruction.call);
      write(part, instruction.workspace,
            {.role = Role::workspace, .pass = task.pass, .origin = instruction.origin, .size = workspace},
            step);
      if (!overwrites_an_input(instruction)) {
        write(part, instruction.output,
              {.pass = task.pass, .origin = instruction.origin, .size = instruction.call.output.bytes()},
              step);
      }
      ++step;
    }
  }

  void send(const Part& part, const Transfer::Piece& piece) {
    for (const std::size_t entry :
         read(part, piece.source, {0, static_cast<std::int64_t>(piece.size.count())}, last_step())) {
      in_transit_.push_back(entry);
      if (part.program->blocks[piece.source.index].message_area) map_.entries[entry].use = memory::Use::links;
    }
  }

  void receive(const Part& part, const Transfer::Piece& piece) {
    // The update sends a number into the middle of settings that are there already.
    if (piece.destination.offset % memory::alignment == 0)
      write(part, piece.destination, {.role = Role::received, .name = piece.name, .size = piece.size},
            task_start_);
    read(part, piece.destination, {0, 1}, last_step());
  }

  TensorMap finish() && {
    map_.step_count = last_step() + 1;
    return std::move(map_);
  }

 private:
  std::int64_t last_step() const { return std::max<std::int64_t>(map_.step_count - 1, 0); }

  void write(const Part& part, const Location& location, TensorMap::Entry entry, std::int64_t step) {
    if (location.space != Location::Space::block || entry.size == Bytes{}) return;
    const Block& block = part.program->blocks[location.index];
    entry.use = block.message_area && entry.role == Role::received ? memory::Use::links : block.use;
    entry.stage = block.stage;
    entry.micro_batch = part.micro_batch;
    entry.offset = Bytes{part.offset_in_arena(location)};
    entry.first_step = entry.last_step = step;
    Written& tensors = written_[{&part, location.index}];
    const std::size_t start = part.offset_in_block(location);
    const auto replaced = overlapping(tensors, start, start + entry.size.count());
    tensors.erase(replaced.begin(), replaced.end());
    tensors.emplace(start, map_.entries.size());
    map_.entries.push_back(std::move(entry));
  }

  /// Gives the tensors that lie there, which live until now.
  std::vector<std::size_t> read(const Part& part, const Location& location, kernels::Reach reach,
                                std::int64_t step) {
    std::vector<std::size_t> found;
    if (location.space != Location::Space::block || reach.begin == reach.end) return found;
    const Written& tensors = written_[{&part, location.index}];
    const std::size_t start = part.offset_in_block(location);
    for (const auto& [offset, index] : overlapping(tensors, start + reach.begin, start + reach.end)) {
      map_.entries[index].last_step = std::max(map_.entries[index].last_step, step);
      found.push_back(index);
    }
    return found;
  }

  std::ranges::subrange<Written::const_iterator> overlapping(const Written& tensors, std::size_t begin,
                                                             std::size_t end) const {
    auto first = tensors.lower_bound(begin);
    if (first != tensors.begin()) {
      const auto [offset, index] = *std::prev(first);
      if (offset + map_.entries[index].size.count() > begin) --first;
    }
    return {first, tensors.lower_bound(end)};
  }

  const Device& device_;
  TensorMap map_;
  std::int64_t task_start_ = 0;
  std::vector<std::size_t> in_transit_;
  std::map<std::pair<const Part*, int>, Written> written_;  ///< By block.
};

/// With each tick, a micro-batch runs on a stage, and then its messages travel.
void add_wavefront(const Executable& executable, const Deployment& deployment, int replica,
                   GlobalOrder& global_order) {
  const int first_stage = executable.program_of(0, replica)->first_stage();
  const int stage_count = executable.program_of(0, replica)->last_stage() + 1 - first_stage;
  const auto first_part = static_cast<int>(global_order.parts.size());
  const auto count =
      static_cast<int>(std::min<std::int64_t>(executable.batch_split.count(), 2 * stage_count + 2));
  for (std::uint32_t turn = 0; std::cmp_less(turn, count); ++turn)
    global_order.parts.push_back(
        deployment.rings.part(executable.program_of(turn, replica), turn, {turn, turn}));
  for (int tick = -1; tick < count + stage_count; ++tick) {
    std::vector<GlobalOrder::Entry> transfers;
    for (int own = std::min(tick + 1, count - 1); own >= 0 && tick - own < stage_count; --own) {
      const int part = first_part + own;
      const Program& program = *global_order.parts[part].program;
      const int stage = first_stage + tick - own;
      if (stage < program.last_stage()) {
        if (const auto feed = program.tasks[program.tasks_of_stage[stage + 1].front()].feed)
          transfers.push_back({part, {Item::Kind::transfer, *feed}});
      }
      if (stage < first_stage) continue;
      const int task = program.tasks_of_stage[stage].front();
      global_order.entries.push_back({part, {Item::Kind::task, task}});
      for (const int send : program.tasks[task].sends)
        transfers.push_back({part, {Item::Kind::transfer, send}});
    }
    global_order.entries.insert(global_order.entries.end(), transfers.begin(), transfers.end());
  }
}

}  // namespace

std::vector<Bytes> TensorMap::live_bytes() const {
  std::vector<Bytes> born(step_count);
  std::vector<Bytes> dying(step_count);
  for (const Entry& entry : entries) {
    born[entry.first_step] += memory::aligned(entry.size);
    dying[entry.last_step] += memory::aligned(entry.size);
  }
  std::vector<Bytes> live(step_count);
  Bytes held;
  for (std::int64_t step = 0; step < step_count; ++step) {
    live[step] = held += born[step];
    held -= dying[step];
  }
  return live;
}

std::vector<TensorMap> map_tensors(const GlobalOrder& global_order, const Plan& plan) {
  std::vector<TensorMapper> mappers{plan.devices.begin(), plan.devices.end()};
  follow(global_order, plan, mappers);
  std::vector<TensorMap> maps;
  maps.reserve(mappers.size());
  for (TensorMapper& mapper : mappers) maps.push_back(std::move(mapper).finish());
  return maps;
}

GlobalOrder global_order_of(const Executable& executable, const Deployment& deployment, const Plan& plan) {
  GlobalOrder global_order{.arenas = deployment.rings.arenas()};
  for (int replica = 0; replica < plan.replica_count(); ++replica)
    add_wavefront(executable, deployment, replica, global_order);
  return global_order;
}

}  // namespace troupe::pipeline
