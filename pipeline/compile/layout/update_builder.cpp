#include "pipeline/compile/layout/update_builder.h"

namespace troupe::pipeline {

std::vector<Run> Run::parts(std::int64_t elements_max) const {
  std::vector<Run> result;
  for (std::int64_t first = 0; first < count; first += elements_max)
    result.push_back(slice(first, std::min(elements_max, count - first)));
  return result;
}

Run UpdateBuilder::temporary(int task, ElementType element, std::int64_t count) {
  return {extend(this->task(task).scratch, TensorType{element, {count}}.bytes()), element, count};
}

void UpdateBuilder::launch(int task, const kernels::Primitive& primitive, const std::vector<Run>& inputs,
                           const Run& output) {
  kernels::Call call{primitive, {}, output.type()};
  std::vector<Location> locations;
  for (const Run& input : inputs) {
    call.inputs.push_back({input.element, {input.count}, {input.stride}});
    locations.push_back(input.location);
  }
  Instruction instruction{std::move(call), std::move(locations), output.location};
  const int stage = this->task(task).stage;
  instruction.origin = plan_.stages[stage].first_node;
  const Bytes needed = kernels::workspace_bytes(plan_.device_of(stage), instruction.call);
  auto& [location, size] = workspaces_[task];
  if (needed > size) location = extend(this->task(task).scratch, size = needed);
  instruction.workspace = location;
  add_instruction(task, std::move(instruction));
}

void UpdateBuilder::clear(int stage, std::span<const Run> runs) {
  const int task = add_task(stage);
  const Location zero = literal(task, 0).location;  // Its bytes are 0 in any type, so nothing is converted.
  for (const Run& run : runs) launch(task, kernels::Cast{}, {{zero, run.element, run.count, 0}}, run);
}

}  // namespace troupe::pipeline
