#pragma once

#include "model/stage_definition.h"

namespace troupe::modeling {

/// The declared inputs, and then those that only ONNX files declare. Throws Refusal for a tensor that is
/// given twice or not at all.
std::vector<graph::ModelInput> find_inputs(const ModelDefinition& definition);

/// The files' inputs that have defaults, but for those whose names another tensor has.
std::vector<graph::ModelInput> find_optional_inputs(const ModelDefinition& definition);

/// Each stage after those that it reads from, with the pinned ones in the order of their devices, and
/// otherwise as they were added. Throws Refusal for a cycle, and for pins that allow no such order.
std::vector<std::shared_ptr<const StageDefinition>> sort_stages(
    const std::vector<std::shared_ptr<const StageDefinition>>& stages);

}  // namespace troupe::modeling
