#pragma once

#include "graph/decoder/batch_graph.h"
#include "pipeline/compile/layout/program.h"
#include "pipeline/compile/program_cache.h"
#include "troupe/precision.h"

namespace troupe::pipeline {

/// What a program of generation is for.
struct BatchProgram {
  graph::BatchShape shape;
  std::int64_t context = 0;
  std::int64_t page_count = 0;
};

/// What another rank needs, beside the plan and the job's own settings, to compile some programs again.
struct CompileRequest {
  InputSignature inputs;
  std::optional<InputSignature> evaluation;
  std::int64_t count = 1;  ///< Of a request's micro-batches, or of the rows in a training step.
  Precision precision = Precision::model;  ///< A saved plan or a checkpoint may have settled it.
  bool is_alone = false;                   ///< No other request is ever under way with it.
  std::vector<SharedProgram> programs;
  std::optional<BatchProgram> generation;  ///< In place of all the above.
};

/// How other ranks come by a pipeline's programs and first state.
struct InstallRequest {
  std::vector<CompileRequest> compile_requests;
  std::vector<bool> restored;  ///< By parameter, if there is a checkpoint: whether that has its state.
};

}  // namespace troupe::pipeline
