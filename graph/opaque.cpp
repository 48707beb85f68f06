#include "graph/opaque.h"

#include "graph/inspect.h"

namespace troupe::graph {
namespace {

std::vector<Value> unpack_all(Value call, const kernels::Routine& routine) {
  std::vector<Value> results;
  results.reserve(routine.results.size());
  for (const TensorType& type : routine.results) {
    results.push_back(
        call.builder().add(Unpack{results.size(), routine.offset_of(results.size())}, {call}, type));
  }
  return results;
}

}  // namespace

std::vector<Value> invoke(Builder& builder, const std::shared_ptr<const kernels::Routine>& routine,
                          const std::vector<Value>& inputs) {
  const auto size = static_cast<std::int64_t>(routine->offset_of(routine->results.size()));
  return unpack_all(builder.add(Opaque{routine}, inputs, {ElementType::uint8, {size}}), *routine);
}

std::vector<Value> invoke_backward(Value call, const std::vector<std::optional<Value>>& gradients) {
  const kernels::Routine& routine = *call.node().as<Opaque>()->routine;
  std::vector<Value> inputs = inputs_of(call);
  for (const Value result : unpack_all(call, routine)) inputs.push_back(result);
  for (std::size_t result = 0; result < gradients.size(); ++result) {
    inputs.push_back(gradients[result] ? *gradients[result]
                                       : full(call.builder(), routine.results[result], 0));
  }
  return invoke(call.builder(), routine.backward(), inputs);
}

}  // namespace troupe::graph
