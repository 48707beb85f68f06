#include "pipeline/runtime/stage/cuda_graph_cache.h"

#include <utility>

#include "base/log.h"
#include "kernels/contracts.h"
#include "kernels/routine.h"
#include "memory/cuda/replay.h"
#include "troupe/error.h"

namespace troupe::pipeline {
namespace {

/// The driver keeps each launch's arguments on the GPU, outside the plan.
constexpr std::size_t captured_launches_max = 16'384;

/// The runs of instructions that need no Fault, and in which a graph has launches to save.
std::vector<InstructionRange> replayable_stretches(const Task& task) {
  using namespace kernels;
  std::vector<InstructionRange> stretches{{}};
  for (std::size_t next = 1; const Instruction& instruction : task.instructions) {
    if (is_any_of<Gather, Scatter, LogLikelihood, LogLikelihoodGradient>(instruction.call))
      stretches.push_back({.first = next});
    stretches.back().end = next++;
  }
  std::erase_if(stretches, [&](InstructionRange range) {
    const std::size_t count = range.end - range.first;
    return count == 0 || (count == 1 && !task.instructions[range.first].call.routine);
  });
  return stretches;
}

}  // namespace

CudaGraphCache::Occurrence::Occurrence(const Task& own, const Executor& executor, const Part& part,
                                       std::byte* arena)
    : task(&own) {
  for (const Instruction& instruction : own.instructions) {
    for (const Location& input : instruction.inputs)
      addresses.push_back(executor.address(input, part, arena));
    addresses.push_back(executor.address(instruction.output, part, arena));
    addresses.push_back(executor.address(instruction.workspace, part, arena));
  }
}

bool CudaGraphCache::suits(const Task& task) {
  const auto objects = [](const Instruction& one) {
    return one.call.routine && !one.call.routine->capturable;
  };
  return std::ranges::none_of(task.instructions, objects) && !replayable_stretches(task).empty();
}

bool CudaGraphCache::will_capture(const Occurrence& occurrence) const {
  const auto found = graphs_.find(occurrence);
  return found != graphs_.end() && found->second.empty() && !has_failed_;
}

std::vector<CudaGraphCache::Graph> CudaGraphCache::capture(
    const Task& task, memory::Stream& stream, const std::function<void(InstructionRange)>& enqueue) {
  std::vector<Graph> graphs;
  for (const InstructionRange range : replayable_stretches(task))
    graphs.push_back({range, memory::cuda::capture(stream, [&] { enqueue(range); })});
  return graphs;
}

void CudaGraphCache::launch(const Occurrence& occurrence, memory::Stream& stream,
                            const std::function<void(InstructionRange)>& enqueue) {
  if (will_capture(occurrence)) {
    try {
      graphs_[occurrence] = capture(*occurrence.task, stream, enqueue);
    } catch (const Error& error) {
      // A fault that is not the capture's own returns at the plain launch.
      has_failed_ = true;
      log::warning("stage {} goes on without new CUDA graphs: {}", occurrence.task->stage, error.what());
    }
  }
  const std::size_t count = occurrence.task->instructions.size();
  std::size_t next = 0;
  if (const auto found = graphs_.find(occurrence); found != graphs_.end()) {
    for (const auto& [range, replay] : found->second) {
      enqueue({std::exchange(next, range.end), range.first});
      replay();
    }
  } else if (launch_count_ + count <= captured_launches_max) {
    graphs_.try_emplace(occurrence);
    launch_count_ += count;
  }
  enqueue({next, count});
}

}  // namespace troupe::pipeline
