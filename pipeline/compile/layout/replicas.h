#pragma once

#include "pipeline/compile/layout/program.h"
#include "pipeline/schedule/replicas.h"

// Each replica is planned and compiled as a pipeline of its own, and runs as a part of the whole.
namespace troupe::pipeline {

struct Replica {
  Plan plan;
  int number = 0;
  int first_stage = 0;
  int first_micro_batch = 0;
  int whole_stage_count = 0;

  /// One of its own programs, with the stages' numbers in the whole.
  SharedProgram in_whole(SharedProgram program) const;
};

std::vector<Replica> replicas_of(const Plan& whole);
Plan side_by_side(std::span<const Plan> replicas);

/// Forwards alone, for the programs of some micro-batches, which are in the order of their replicas.
Schedule inference_schedule(const Plan& plan, std::span<const SharedProgram> programs);

}  // namespace troupe::pipeline
