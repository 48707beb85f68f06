#pragma once

#include "graph/model.h"
#include "io/stored_tensor.h"
#include "troupe/dataset.h"
#include "troupe/error.h"

namespace troupe::pipeline {

/// The tensors that a Dataset has for a model.
class JobData {
 public:
  /// `labels` names a further tensor to take, if it is there.
  JobData(const graph::Model& model, const Dataset& dataset, const std::string& labels = {});

  const io::StoredTensors& tensors() const { return tensors_; }

  /// Stands in for the inputs whose shapes the model fixes, which a plan needs no data for.
  void add_fixed_shapes(const graph::Model& model);

  /// Only lowering tells whether an absent input is needed, so a Refusal from `action` gains a list of what
  /// is absent and what is present.
  template <class Action>
  auto explaining(Action action) const try {
    return action();
  } catch (const Refusal&) {
    rethrow_explained();
  }

 private:
  void add_given(const graph::Model& model, const Dataset& dataset, const std::string& labels);
  [[noreturn]] void rethrow_explained() const;

  io::StoredTensors tensors_;
  std::map<std::string, std::int64_t> dimensions_;
  std::vector<std::string> present_;
  std::vector<std::string> absent_;
};

}  // namespace troupe::pipeline
