#include "pipeline/runtime/stage/executor.h"

#include <boost/container/small_vector.hpp>

#include "base/copy_bytes.h"
#include "base/errors.h"
#include "base/text.h"

namespace troupe::pipeline {
namespace {

bool reads_packed(const Program& program, const Instruction& instruction, const StageState& state) {
  return std::ranges::any_of(instruction.inputs, [&](const Location& input) {
    return input.space == Location::Space::state && state.at(program.state[input.index].key).packing;
  });
}

}  // namespace

Executor::Executor(SharedProgram program, int stage, const StageState& state, const Tools& tools)
    : model_(tools.model), program_(std::move(program)) {
  for (const StateTensor& tensor : program_->state) {
    state_.push_back(tensor.stage == stage ? state.at(tensor.key).buffer.data() : nullptr);
  }
  Bytes largest_probe;
  for (const int index : program_->tasks_of_stage[stage]) {
    const Task& task = program_->tasks[index];
    PreparedTask& prepared = tasks_[index];
    for (const Instruction& instruction : task.instructions) {
      prepared.kernels.push_back(reads_packed(*program_, instruction, state)
                                     ? kernels::host::prepare_packed(instruction.call, tools.backend.device())
                                     : tools.library.prepare(instruction.call));
      prepared.calls.add(instruction.call, prepared.kernels.back()->dispatch());
      if (instruction.probe) largest_probe = std::max(largest_probe, instruction.call.output.bytes());
    }
    prepared.literals = tools.backend.allocate_staging(Bytes{task.literals.size()});
    copy_bytes(task.literals, {prepared.literals.get(), task.literals.size()});
  }
  if (tools.backend.device().kind != DeviceKind::host)
    probe_staging_ = tools.backend.allocate_staging(largest_probe);
}

std::byte* Executor::address(const Location& location, const Part& part, std::byte* arena) const {
  if (location.space == Location::Space::state) return state_[location.index] + location.offset;
  return arena + part.offset_in_arena(location);
}

void Executor::copy_literals(memory::Stream& stream, int task, const Part& part, std::byte* arena) const {
  const Task& own = program_->tasks[task];
  if (own.literals.empty()) return;
  stream.copy(arena + part.offsets[own.scratch].count(), tasks_.at(task).literals.get(), own.literals.size());
}

void Executor::launch(int task, const Part& part, std::byte* arena, kernels::Fault* fault,
                      InstructionRange range, std::span<const BorrowedInput> borrowed,
                      memory::SpareThread* spare_thread) const {
  const auto source_of = [&](const Location& input) {
    for (const auto [piece, data] : borrowed) {
      const Location& start = piece->destination;
      if (input.space == start.space && input.index == start.index && input.offset >= start.offset &&
          input.offset < start.offset + piece->size.count())
        return data + (input.offset - start.offset);
    }
    return address(input, part, arena);
  };
  boost::container::small_vector<std::byte*, 8> inputs;
  for (auto kernel = tasks_.at(task).kernels.begin() + static_cast<std::ptrdiff_t>(range.first);
       const Instruction& instruction :
       std::span{program_->tasks[task].instructions}.first(range.end).subspan(range.first)) {
    inputs.clear();
    for (const Location& input : instruction.inputs) inputs.push_back(source_of(input));
    try {
      (*kernel++)->launch({{inputs.data(), inputs.size()},
                           address(instruction.output, part, arena),
                           address(instruction.workspace, part, arena),
                           fault,
                           instruction.origin,
                           spare_thread});
    } catch (const StageError&) {
      throw;
    } catch (...) {
      std::rethrow_exception(
          with_context(std::current_exception(), describe_node(model_, instruction.origin)));
    }
  }
}

std::string describe_node(const graph::Model& model, graph::Origin origin) {
  if (origin >= std::ssize(model.nodes)) return "the output";
  return fmt::format("node {} ({})", quote(model.nodes[origin].name),
                     printable(model.nodes[origin].operator_type));
}

}  // namespace troupe::pipeline
