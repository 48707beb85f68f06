#pragma once

#include "pipeline/plan/training.h"

namespace troupe::pipeline {

/// Cuts batches to their longest row, by a padding mask. Only the end is cut, since positions count from the
/// start.
class Trimmer {
 public:
  /// Finds the tensors that have the mask's axis of positions. Throws Refusal if the model cannot do with
  /// less of it.
  Trimmer(const Objective& objective, const Examples& examples, std::string mask);

  /// `batch` has the tensors with rows, by the names that the examples give them.
  void trim(Tensors& batch) const;

 private:
  std::string mask_;
  std::vector<std::string> names_;
};

}  // namespace troupe::pipeline
