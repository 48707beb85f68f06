#include "model/stage_definition.h"

#include "base/errors.h"
#include "base/text.h"

namespace troupe::modeling {

const TensorType& LoweringRequest::type_of(const std::string& input) const {
  const auto found = types.find(input);
  if (found == types.end()) refuse("the input {} is not given", quote(input));
  return found->second;
}

void with_stage_context(const Wiring& wiring, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error&) {
    if (wiring.name.empty()) throw;
    std::rethrow_exception(with_context(std::current_exception(), "stage " + quote(wiring.name)));
  }
}

}  // namespace troupe::modeling
