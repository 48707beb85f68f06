#include "pipeline/compile/layout/program.h"

#include "base/errors.h"

namespace troupe::pipeline {

Bytes Transfer::size() const {
  Bytes total;
  for (const Piece& piece : pieces) total += piece.size;
  return total;
}

bool Program::calls_routines() const {
  return std::ranges::any_of(tasks, [](const Task& task) {
    return std::ranges::any_of(task.instructions,
                               [](const Instruction& one) { return one.call.routine != nullptr; });
  });
}

Bytes Program::host_bytes() const {
  constexpr Bytes for_an_instruction = 2_KiB;
  Bytes total;
  // The executors hold the literals again.
  for (const Task& task : tasks)
    total += for_an_instruction * task.instructions.size() + Bytes{task.literals.size()} * 2;
  return total;
}

std::span<const int> Program::tasks_of(int stage, Pass pass) const {
  const std::span<const int> own = tasks_of_stage[stage];
  if (pass == Pass::backward) return own.subspan(1);
  return std::ranges::equal_range(own, std::optional{pass}, {}, [&](int task) { return tasks[task].pass; });
}

std::vector<std::pair<Location, Bytes>> Program::state_touched_by(const Task& task) const {
  std::vector<std::pair<Location, Bytes>> touched;
  const auto touch = [&](const Location& start, Bytes size) {
    if (start.space == Location::Space::state) touched.emplace_back(start, size);
  };
  for (const Instruction& instruction : task.instructions) {
    for (auto operand = instruction.call.inputs.begin(); const Location& input : instruction.inputs) {
      const auto [begin, end] = kernels::reach_of(*operand++);
      touch(input + begin, Bytes{static_cast<std::size_t>(end - begin)});
    }
    touch(instruction.output, instruction.call.output.bytes());
  }
  for (const int send : task.sends) {
    for (const Transfer::Piece& piece : transfers[send].pieces) touch(piece.source, piece.size);
  }
  return touched;
}

Location ProgramBuilder::state(const StateTensor& tensor) {
  const auto [entry, added] = state_indices_.try_emplace({tensor.stage, tensor.key}, program_.state.size());
  if (added) program_.state.push_back(tensor);
  return {Location::Space::state, entry->second};
}

Location ProgramBuilder::add_block(const Block& block) {
  program_.blocks.push_back(block);
  return {Location::Space::block, static_cast<int>(program_.blocks.size()) - 1};
}

Location ProgramBuilder::extend(int block, Bytes bytes) {
  Bytes& size = program_.blocks[block].size;
  const Bytes start = memory::aligned(size);
  size = start + bytes;
  return {Location::Space::block, block, start.count()};
}

int ProgramBuilder::add_task(int stage, std::optional<Pass> pass, int bucket) {
  const int scratch = add_block({stage, stage}).index;
  const auto index = static_cast<int>(program_.tasks.size());
  program_.tasks.push_back(
      {.stage = stage, .pass = pass, .scratch = scratch, .blocks_written = {scratch}, .bucket = bucket});
  program_.tasks_of_stage[stage].push_back(index);
  return index;
}

Location ProgramBuilder::add_literal(int task, const Tensor& tensor) {
  const int scratch = program_.tasks[task].scratch;
  std::vector<std::byte>& literals = program_.tasks[task].literals;
  ensure(program_.blocks[scratch].size.count() == literals.size(), "literals start a task's scratch");
  const std::size_t offset =
      divide_up(literals.size(), kernels::vector_alignment) * kernels::vector_alignment;
  literals.resize(offset);
  literals.insert(literals.end(), tensor.bytes().begin(), tensor.bytes().end());
  program_.blocks[scratch].size = Bytes{literals.size()};
  return {Location::Space::block, scratch, offset};
}

void ProgramBuilder::add_instruction(int task, Instruction instruction) {
  Task& owner = program_.tasks[task];
  const auto use = [&](const Location& location, std::set<int>& blocks) {
    if (location.space != Location::Space::block) return;
    blocks.insert(location.index);
    const int tick = owner.tick_count - 1;
    owner.ticks_of_block.try_emplace(location.index, tick, tick).first->second.second = tick;
  };
  for (const Location& input : instruction.inputs) use(input, owner.blocks_read);
  use(instruction.output, owner.blocks_written);
  use(instruction.workspace, owner.blocks_written);
  owner.cost += instruction.cost;
  owner.instructions.push_back(std::move(instruction));
}

void ProgramBuilder::send(int task, int to, Transfer::Piece piece) {
  std::vector<int>& sends = program_.tasks[task].sends;
  auto found = std::ranges::find(sends, to, [&](int index) { return program_.transfers[index].to; });
  if (found == sends.end()) {
    found = sends.insert(found, static_cast<int>(program_.transfers.size()));
    program_.transfers.push_back({program_.tasks[task].stage, to});
  }
  program_.transfers[*found].pieces.push_back(std::move(piece));
}

void ProgramBuilder::feed(int task, Transfer::Piece piece) {
  std::optional<int>& index = program_.tasks[task].feed;
  if (!index) {
    index = program_.transfers.size();
    program_.transfers.push_back({caller, program_.tasks[task].stage});
  }
  program_.transfers[*index].pieces.push_back(std::move(piece));
}

std::vector<memory::Footprint> footprints_of(const std::set<StateTensor>& state,
                                             std::vector<memory::Footprint> arenas, const Plan& plan) {
  for (const StateTensor& tensor : state) {
    arenas[plan.rank_of(tensor.stage)][tensor.key.use()] += memory::aligned(tensor.type.bytes());
  }
  return arenas;
}

}  // namespace troupe::pipeline
