#pragma once

#include <cstdint>
#include <string>

namespace troupe::pipeline {

/// How closely an invocation's work is followed.
struct TraceLevel {
  bool annotated = false;  ///< With NVTX ranges.
  bool timed = false;      ///< By the device's own clock, for the recording.
  bool dumped = false;
};

/// An invocation as profilers, traces and dumps know it.
struct TraceContext {
  /// A micro-batch of generation is a `prompt` if it has any tokens of one.
  enum class Kind : std::uint8_t { request, step, evaluation, prompt, decode };

  Kind kind = Kind::request;
  std::int64_t number = 0;  ///< The Observer numbers requests and evaluations.
  std::string tag;          ///< The caller's name for a request.
  TraceLevel trace_level;   ///< The Observer decides it.

  bool generates() const { return kind == Kind::prompt || kind == Kind::decode; }

  /// The tag, or else "step 3".
  std::string title() const;
};

}  // namespace troupe::pipeline
