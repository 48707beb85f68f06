#pragma once

#include "pipeline/runtime/workers.h"

// What rank 0 and each other rank tell each other. A plain struct travels with no code of its own, but for
// its functions and shared pointers, which arrive empty.
namespace troupe::pipeline::control {

struct Hello {
  std::map<std::string, std::string> settings;
  std::string affinity;
  int core_count = 0;
  int gpu_count = 0;
};

struct Failure {
  enum class Kind : std::uint8_t { error, refusal, cancelled, stage_error, device_lost };

  static Failure of(const std::exception_ptr& error);
  std::exception_ptr error() const;

  Kind kind = Kind::error;
  std::string message;
};

enum class Note : std::uint8_t { done, welcome, leave, stop };

/// Asks for the capacity of one of the entries that share a memory.
struct CapacityQuery {
  std::vector<Device> devices;
  std::size_t own = 0;
  Bytes held;
};

/// Programs go by the numbers that rank 0 gives them.
struct Load {
  struct NewPrograms {
    CompileRequest request;
    std::vector<std::uint64_t> numbers;
    std::vector<std::uint32_t> checksums;
  };

  std::vector<NewPrograms> compiled;
  std::vector<std::uint64_t> programs;
  std::vector<bool> restored;
  bool only_adds = false;
};

/// One stage's commands for one batch.
struct Run {
  int stage = 0;
  int fault_index = 0;
  TraceContext trace_context;
  bool has_failed = false;
  std::vector<std::pair<std::uint64_t, Part>> parts;      ///< Each with its program.
  std::vector<std::pair<std::size_t, Command>> commands;  ///< Each with its part.
};

/// Asks rank 0 for some bytes of a checkpoint.
struct Fetch {
  StateTensor tensor;
  std::size_t offset = 0;
  std::size_t size = 0;
};

/// Of what was asked for alone, and not of the whole pipeline.
struct RpcFailure {
  Failure failure;
};

/// Each with its part in the Run. Times are those of the sender's clock.
using Spans = std::vector<std::pair<std::size_t, Span>>;

/// Ranks of different versions get only as far as the first two, so those keep their places and fields.
using Body =
    std::variant<Hello, Failure, Note, CapacityQuery, Signal, worker_messages::Start,
                 device_messages::Configure, Load, Run, stage_messages::Download, worker_messages::Migrate,
                 Device, Fetch, RpcFailure, Progress, StageReport, StateSizes, Spans>;

struct Message {
  bool is(Note note) const { return std::holds_alternative<Note>(body) && std::get<Note>(body) == note; }

  Body body;
  std::uint64_t rpc = 0;  ///< Rank 0 numbers what it wants done. Replies repeat that, and end with `done`.
  std::chrono::steady_clock::time_point sent_at;
};

std::string encode(const Message& message);

/// Gives `leave` for anything that is no message.
Message decode(const std::string& bytes);

/// Covers the memory, the transfers, the constants and the kinds of kernel.
std::uint32_t checksum_of(const SharedProgram& program);

}  // namespace troupe::pipeline::control
