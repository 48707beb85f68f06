#pragma once

#include "pipeline/compile/layout/program.h"
#include "pipeline/compile/program_cache.h"
#include "troupe/precision.h"

namespace troupe::pipeline {

/// What another rank needs, beside the plan and the job's own settings, to compile some programs again.
struct CompileRequest {
  InputSignature inputs;
  std::optional<InputSignature> evaluation;
  std::int64_t count = 1;  ///< Of a request's micro-batches, or of the rows in a training step.
  Precision precision = Precision::model;  ///< A saved plan or a checkpoint may have settled it.
  bool is_alone = false;                   ///< No other request is ever under way with it.
  std::vector<SharedProgram> programs;
};

/// How other ranks come by a pipeline's programs and first state.
struct InstallRequest {
  std::vector<CompileRequest> compile_requests;
  std::vector<bool> restored;  ///< By parameter, if there is a checkpoint: whether that has its state.
};

}  // namespace troupe::pipeline
