#pragma once

#include "pipeline/compile/flow/instrumentation.h"
#include "pipeline/runtime/stage/observer.h"

namespace troupe::pipeline {

/// Looks at the probes of one action in turn: it prints and saves them, and finds where NaNs begin.
class TensorDumper {
 public:
  /// `place` reads "stage 1 on cpu 1".
  TensorDumper(const graph::Model& model, Observer& observer, Command command, std::string place)
      : model_(model), observer_(observer), command_(std::move(command)), place_(std::move(place)) {}

  /// A NaN, or a file that cannot be written, fails the invocation.
  void look(const graph::Probe& probe, const Tensor& tensor);

 private:
  void dump(const graph::Probe& probe, const Tensor& tensor);
  void check(const graph::Probe& probe, const Tensor& tensor);
  std::string heading(const graph::Probe& probe) const;
  std::string file_name(const graph::Probe& probe) const;

  const graph::Model& model_;
  Observer& observer_;
  Command command_;
  std::string place_;

  // Of the node in hand.
  std::string text_;
  std::string complaint_;
  bool causes_are_finite_ = true;
};

}  // namespace troupe::pipeline
