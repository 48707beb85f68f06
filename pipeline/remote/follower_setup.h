#pragma once

#include "graph/model.h"
#include "pipeline/compile/compile_request.h"
#include "troupe/observation.h"

namespace troupe::pipeline {

/// What a rank other than 0 brings to a pipeline. Compiling is a pure function, so it needs no data, and
/// programs never travel.
struct FollowerSetup {
  std::shared_ptr<const graph::Model> model;
  Observation observation;
  std::function<std::vector<SharedProgram>(const CompileRequest&, const Plan&)> compile;
};

}  // namespace troupe::pipeline
