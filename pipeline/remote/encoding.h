#pragma once

#include <control.pb.h>

#include "pipeline/runtime/stage/stage_actor.h"

// From values to the parts of messages, and back.
namespace troupe::pipeline {

control::Message message_with(control::Note note);

std::int64_t encode(std::chrono::steady_clock::time_point time);

control::Failure encode(const std::exception_ptr& error);
std::exception_ptr decode(const control::Failure& failure);

control::Device encode(const Device& device);
Device decode(const control::Device& device);

control::Plan encode(const Plan& plan);
Plan decode(const control::Plan& plan);

/// Of its programs, only the checksums.
control::CompileRequest encode(const CompileRequest& request);
CompileRequest decode(const control::CompileRequest& request);

control::State encode(const StateTensor& tensor);
StateTensor decode(const control::State& state);

/// Without the network and the completion.
control::Configure encode(const device_messages::Configure& configure);
device_messages::Configure decode(const control::Configure& configure);

/// Without the memory.
control::DetachedState encode(const DetachedState& detached);
DetachedState decode(const control::DetachedState& detached);

control::Progress encode(const Progress& progress);
Progress decode(const control::Progress& progress);

control::Report encode(const StageReport& report);
StageReport decode(const control::Report& report);

/// Covers the memory, the transfers, the constants and the kinds of kernel.
std::uint32_t checksum_of(const Program& program);

}  // namespace troupe::pipeline
