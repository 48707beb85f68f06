#pragma once

#include "pipeline/compile/flow/dataflow.h"
#include "pipeline/compile/layout/program.h"

namespace troupe::pipeline {

/// Whether memory can pass from one block to another within a task of training. That needs less of it, and
/// takes several times as long to lay out.
enum class Granularity : std::uint8_t { coarse, fine };

/// These cut a dataflow into each stage's tasks and the transfers between them.
SharedProgram compile(const Dataflow& flow, const Plan& plan, Granularity granularity = Granularity::coarse);

/// For a replica's last micro-batch, whose gradients travel while the backward pass goes on. Null if no pass
/// is worth dividing into buckets.
SharedProgram compile_in_buckets(const Dataflow& flow, const Plan& plan, Granularity granularity);

/// For serving a lone request of so many micro-batches, which may need less room than a stream of them.
SharedProgram compile_alone(const Dataflow& flow, const Plan& plan, std::int64_t micro_batch_count);

}  // namespace troupe::pipeline
