#pragma once

#include "pipeline/compile/layout/program.h"

namespace troupe::pipeline {

/// Elements in a row.
struct Run {
  Location location;
  ElementType element = ElementType::float32;
  std::int64_t count = 1;
  std::int64_t stride = 1;

  TensorType type() const { return {element, {count}}; }
  Run slice(std::int64_t first, std::int64_t length) const {
    return {location + first * byte_width(element), element, length};
  }

  /// Large tensors are handled in parts, so that the update needs little memory besides the state.
  std::vector<Run> parts(std::int64_t elements_max = std::int64_t{1} << 20) const;
};

/// Writes the update's program, whose kernels all work on runs.
class UpdateBuilder : public ProgramBuilder {
 public:
  explicit UpdateBuilder(const Plan& plan) : ProgramBuilder(plan.stage_count()), plan_(plan) {}

  const Plan& plan() const { return plan_; }

  /// The tasks from here on wait for this bucket of gradients, which is no earlier than the one before.
  void await(int bucket) { bucket_ = bucket; }
  int bucket() const { return bucket_; }

  int add_task(int stage) { return ProgramBuilder::add_task(stage, std::nullopt, bucket_); }

  Run run_of(const StateTensor& tensor) {
    return {state(tensor), tensor.type.element, element_count(tensor.type.shape)};
  }
  Run literal(int task, double number) {
    return {add_literal(task, Tensor::of<double>({}, {number})), ElementType::float64};
  }
  Run temporary(int task, ElementType element, std::int64_t count);

  void launch(int task, const kernels::Primitive& primitive, const std::vector<Run>& inputs,
              const Run& output);

  /// A task of its own, which sets them to 0.
  void clear(int stage, std::span<const Run> runs);

 private:
  const Plan& plan_;
  int bucket_ = 0;
  std::map<int, std::pair<Location, Bytes>> workspaces_;  ///< By task: the largest so far.
};

}  // namespace troupe::pipeline
