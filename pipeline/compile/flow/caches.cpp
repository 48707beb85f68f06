#include "pipeline/compile/flow/caches.h"

#include <algorithm>

#include "base/log.h"
#include "base/text.h"

namespace troupe::pipeline {
namespace {

constexpr std::string_view cache_prefix = "past_key_values";
constexpr std::string_view branch_input = "use_cache_branch";

/// The origin of what is supplied, by which it is known again.
constexpr std::string_view supplied_origin = "what stands in for it";

bool is_cache(std::string_view name) { return name.starts_with(cache_prefix); }

io::StoredTensor supplied(Tensor tensor) {
  io::StoredTensor stored = io::stored(std::move(tensor));
  stored.origin = supplied_origin;
  return stored;
}

/// Those of the first input that has rows of something, as tokens do.
std::int64_t token_rows(const graph::Model& model, const io::StoredTensors& inputs) {
  for (const graph::ModelInput& input : model.inputs) {
    const auto found = inputs.find(input.name);
    if (found != inputs.end() && found->second.type.shape.size() > 1) return found->second.type.shape[0];
  }
  return 1;
}

}  // namespace

void supply_caches(const graph::Model& model, io::StoredTensors& inputs) {
  // They follow the other inputs, which may have been enlarged since.
  std::erase_if(inputs, [](const auto& entry) { return entry.second.origin == supplied_origin; });
  bool is_given = false;
  bool has_tokens = false;
  for (const auto& [name, tensor] : inputs) {
    is_given |= is_cache(name);
    has_tokens |= is_cache(name) && element_count(tensor.type.shape) > 0;
  }
  const std::int64_t rows = token_rows(model, inputs);
  for (const graph::ModelInput& input : model.inputs) {
    if (input.name == branch_input && input.element == ElementType::boolean) {
      const Shape shape(input.dimensions ? input.dimensions->size() : 0, 1);
      inputs.try_emplace(input.name, supplied(Tensor::of<bool>(shape, {has_tokens})));
    } else if (is_cache(input.name) && !is_given) {
      if (const auto shape = input.empty_shape(rows))
        inputs[input.name] = supplied(Tensor{{input.element, *shape}});
    }
  }
}

void note_supplied_caches(const io::StoredTensors& inputs) {
  std::size_t caches = 0;
  for (const auto& [name, tensor] : inputs)
    caches += is_cache(name) && tensor.origin == supplied_origin ? 1 : 0;
  if (caches > 0)
    log::info("the cache is taken as empty, since it is not given: {} named {}*", counted(caches, "input"),
              cache_prefix);
  if (const auto flag = inputs.find(branch_input);
      flag != inputs.end() && flag->second.origin == supplied_origin)
    log::info("{} is not given, so it is taken as {}", branch_input,
              io::load(flag->second).values<bool>()[0]);
}

}  // namespace troupe::pipeline
