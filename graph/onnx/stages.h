#pragma once

#include <onnx/onnx_pb.h>

#include "graph/onnx/onnx.h"
#include "graph/onnx/onnx_model.h"

// ONNX's own annotation of pipeline stages, which it has had since IR 11.
namespace troupe::graph::importer {

/// That of the node's last device configuration that has one.
std::optional<std::int64_t> stage_of(const onnx::NodeProto& node);

/// Puts the nodes of each stage together. One with no stage stays with the node before it.
void group_by_stage(std::vector<SourceNode>& nodes);

/// The nodes at which the stage rises.
std::vector<Origin> annotated_cuts(const OnnxModel& model);

/// Gives `copy`, a copy of the model's message, a configuration named "troupe" in place of any that it has.
void annotate_stages(const OnnxModel& model, const StageAnnotation& annotation, onnx::ModelProto& copy);

}  // namespace troupe::graph::importer
