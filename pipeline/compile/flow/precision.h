#pragma once

#include "graph/model.h"
#include "pipeline/compile/flow/dataflow.h"
#include "troupe/precision.h"

namespace troupe::pipeline {

/// Tells the kernels what `precision` allows them beyond their operands' types.
Dataflow with_precision(Dataflow flow, Precision precision);

/// Reads a parameter as `element`. Reading throws Refusal, naming it, for a value beyond that type's range.
memory::ByteSource weight_source(const graph::ModelParameter& parameter, ElementType element);

}  // namespace troupe::pipeline
