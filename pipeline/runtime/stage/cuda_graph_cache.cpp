#include "pipeline/runtime/stage/cuda_graph_cache.h"

#include <algorithm>

#include "base/log.h"
#include "kernels/contracts.h"
#include "kernels/routine.h"
#include "memory/cuda/replay.h"
#include "troupe/error.h"

namespace troupe::pipeline {
namespace {

/// The driver keeps each launch's arguments on the GPU, outside the plan.
constexpr std::size_t captured_launches_max = 32'768;

bool may_fault(const Instruction& instruction) {
  using namespace kernels;
  return is_any_of<Gather, Scatter, LogLikelihood, LogLikelihoodGradient>(instruction.call);
}

}  // namespace

CudaGraphCache::Occurrence::Occurrence(const Task& own, const Executor& executor, const Part& part,
                                       std::byte* arena)
    : task(&own) {
  if (std::ranges::any_of(own.instructions, may_fault)) fault = nullptr;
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
  return std::ranges::none_of(task.instructions, objects) &&
         (task.instructions.size() > 1 ||
          (!task.instructions.empty() && task.instructions.front().call.routine));
}

bool CudaGraphCache::will_capture(const Occurrence& occurrence) const {
  const auto found = replays_.find(occurrence);
  return found != replays_.end() && !found->second && !has_failed_;
}

void CudaGraphCache::launch(const Occurrence& occurrence, memory::Stream& stream,
                            const std::function<void()>& enqueue) {
  if (will_capture(occurrence)) {
    try {
      replays_[occurrence] = memory::cuda::capture(stream, enqueue);
    } catch (const Error& error) {
      // A fault that is not the capture's own returns at the plain launch.
      has_failed_ = true;
      log::warning("stage {} goes on without new CUDA graphs: {}", occurrence.task->stage, error.what());
    }
  }
  const std::size_t count = occurrence.task->instructions.size();
  if (const auto found = replays_.find(occurrence); found != replays_.end()) {
    if (found->second) return found->second();
  } else if (launch_count_ + count <= captured_launches_max) {
    replays_.try_emplace(occurrence);
    launch_count_ += count;
  }
  enqueue();
}

}  // namespace troupe::pipeline
