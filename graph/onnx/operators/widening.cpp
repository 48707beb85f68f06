#include "graph/onnx/operators/widening.h"

namespace troupe::graph::importer {

Results apply_widened(Formula formula, const Call& call) {
  const ElementType element = call[0].element();
  if (!is_half(element)) return formula(call);
  Call wide = call;
  for (std::optional<Value>& input : wide.inputs) input = widen_optional(input);
  Results results = formula(wide);
  for (Value& result : results.values) {
    if (result.element() == ElementType::float32) result = cast(result, element);
  }
  return results;
}

}  // namespace troupe::graph::importer
