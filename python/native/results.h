#pragma once

#include "bindings.h"

// The library's results, as the classes of troupe.results.
namespace troupe::python {

template <class... Fields>
nb::object result(const char* name, Fields&&... fields) {
  return nb::module_::import_("troupe.results").attr(name)(std::forward<Fields>(fields)...);
}

inline nb::list result_of(const std::vector<StageStatistics>& stages) {
  nb::list list;
  for (const StageStatistics& stage : stages) {
    list.append(result("StageStatistics", text_of(stage.first_node), stage.device, stage.state.count(),
                       stage.device_memory.count(), stage.device_peak.count(), stage.busy.count(),
                       stage.queue_depth));
  }
  return list;
}

inline nb::object result_of(const GeneratorStatistics& all) {
  return result("GeneratorStatistics", all.prompt_tokens, all.cached_prompt_tokens, all.generated_tokens,
                all.preemptions, all.running, all.waiting, all.cache_tokens, all.cache_tokens_in_use,
                result_of(all.stages));
}

inline nb::object result_of(const Token& token) {
  nb::list alternatives;
  for (const auto& [id, log_probability] : token.alternatives)
    alternatives.append(nb::make_tuple(id, log_probability));
  return result("Token", token.id, token.log_probability, alternatives);
}

inline nb::object result_of(const Generation& generation) {
  constexpr std::array endings{"stop_token", "max_new_tokens", "context"};
  return result("Generation", generation.tokens, endings.at(static_cast<std::size_t>(generation.ending)),
                generation.cached_prompt_tokens, generation.first_token_seconds);
}

inline nb::object result_of(const Evaluation& evaluation) {
  return result("Evaluation", evaluation.loss, evaluation.accuracy, evaluation.perplexity);
}

inline nb::object result_of(const PlanSummary& plan) {
  std::vector<std::size_t> needed;
  needed.reserve(plan.devices.size());
  for (const DeviceMemory& device : plan.devices) needed.push_back(device.needed.count());
  return result("Plan", plan.first_nodes, plan.micro_batches, needed, plan.seconds, plan.cache_tokens,
                text_of(plan.notes + plan.text));
}

}  // namespace troupe::python
