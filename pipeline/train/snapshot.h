#pragma once

#include "pipeline/train/checkpoint.h"
#include "pipeline/train/step_runner.h"

namespace troupe::pipeline {

/// The tensors that training changes, by the names that checkpoints give them.
class Snapshot {
 public:
  Snapshot(const Objective& objective, const Optimizer& optimizer);

  /// Reads those from a checkpoint, and the rest from `otherwise`. Throws Refusal if it is of another job.
  StateSource restore(const Checkpoint& checkpoint, StateSource otherwise) const;

  /// Throws Error, and writes nothing, if a value is not finite.
  std::filesystem::path write(StepRunner& trainer, CheckpointFolder& folder, const JobState& state) const;

 private:
  std::map<StateKey, std::string> names_;
  io::TensorTypes types_;
};

/// Streams a weight that training has changed, in the type that the model gives it. Throws Error at a value
/// that is not finite.
void read_trained(StepRunner& trainer, const graph::Model& model, graph::ParameterIndex index,
                  const memory::ByteSink& sink);

}  // namespace troupe::pipeline
