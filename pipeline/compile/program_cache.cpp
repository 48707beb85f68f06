#include "pipeline/compile/program_cache.h"

#include "pipeline/compile/flow/batch.h"

namespace troupe::pipeline {

bool InputSignature::matches(const io::StoredTensors& inputs) const {
  const auto same_type = [](const auto& known, const auto& given) {
    return known.first == given.first && known.second == given.second.type;
  };
  const auto same_value = [&](const auto& known) {
    const Tensor given = io::load(inputs.at(known.first));
    return std::ranges::equal(known.second.bytes(), given.bytes());
  };
  return std::ranges::equal(types, inputs, same_type) && std::ranges::all_of(values, same_value);
}

io::StoredTensors InputSignature::stand_ins() const {
  io::StoredTensors inputs;
  for (const auto& [name, type] : types) {
    const auto known = values.find(name);
    inputs.emplace(name, known != values.end() ? io::stored(known->second) : shape_only(name, type));
  }
  return inputs;
}

Bytes host_bytes_of(std::span<const SharedProgram> programs) {
  Bytes total;
  for (const SharedProgram& program : programs) total += program->host_bytes();
  return total;
}

}  // namespace troupe::pipeline
