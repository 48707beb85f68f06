#pragma once

#include <stop_token>

#include "pipeline/plan/serving.h"
#include "pipeline/runtime/device/invocation.h"

namespace troupe::pipeline {

/// Where each output's bytes go, by name. Parts come in any order, one at a time.
using OutputSinks = std::map<std::string, memory::ByteSink, std::less<>>;

/// An inference request. Its inputs are read, and its outputs written, a micro-batch at a time.
struct Request {
  io::StoredTensors inputs;

  /// Called before any work, on the thread that submits.
  std::function<OutputSinks(const io::TensorTypes& outputs)> open_outputs;

  /// Called exactly once, with null for success. It neither waits nor throws.
  std::function<void(std::exception_ptr)> done;

  /// If set, hears how many micro-batches have come through.
  std::function<void(std::int64_t finished, std::int64_t count)> progress;

  std::stop_token cancellation;

  /// Names it in profilers and traces.
  std::string tag;

  std::optional<std::chrono::steady_clock::time_point> deadline;

  /// Those of the inputs, and of the caller's buffers for outputs, that lie on a GPU and are ready. Where
  /// that is their stage's GPU, they never come to the host.
  Tensors gpu_inputs;
  Tensors gpu_outputs;
};

/// If the request has tensors on GPUs, `plan` must hold until it has ended. It is null if the
/// stages are in other processes, out of those tensors' reach.
std::shared_ptr<Invocation> make_request_invocation(Request request,
                                                    std::shared_ptr<const Executable> executable,
                                                    const Plan* plan, std::uint64_t seed);

/// Sinks that fill new host tensors, which must outlive them.
OutputSinks open_into(Tensors& outputs, const io::TensorTypes& types);

/// One round of a request whose executable is partial. `resume` gets the request for the next round. Like
/// `done`, which hears of a failure, it neither waits nor throws.
Request partial_round(Request request, std::function<void(Request)> resume);

}  // namespace troupe::pipeline
