#pragma once

#include "kernels/routine.h"
#include "troupe/stage.h"

namespace troupe::modeling {

/// A user's stage, with the types of one call's tensors.
struct StageUse {
  std::shared_ptr<Stage> stage;
  std::string name;
  StageTraits traits;
  std::vector<TensorType> inputs;
  Signature signature;
};

/// It takes the stage's inputs, its parameters by name, and its state, which may be empty.
std::shared_ptr<const kernels::Routine> make_routine(StageUse use);

}  // namespace troupe::modeling
