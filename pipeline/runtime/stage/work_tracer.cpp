#include "pipeline/runtime/stage/work_tracer.h"

#include "pipeline/runtime/stage/tensor_dumper.h"

namespace troupe::pipeline {

/// One task, launched node by node.
class WorkTracer::NodeTracer : public std::enable_shared_from_this<NodeTracer> {
 public:
  NodeTracer(const WorkTracer& tracer, const Command& command, Launcher launcher)
      : tracer_(tracer),
        command_(command),
        instructions_(command.task().instructions),
        launcher_(std::move(launcher)) {
    if (tracer.inspects(command)) dumper_.emplace(tracer.model_, tracer.observer_, command, tracer.place_);
    // The stream keeps the addresses of the times that it has yet to fill in.
    if (tracer.times_nodes(command)) nodes_.reserve(instructions_.size());
  }

  /// A GPU's probes share one buffer in host memory, so it goes on only once each has been looked at.
  bool resume(memory::Stream& stream) {
    if (!std::exchange(has_begun_, true))
      launcher_.executor->copy_literals(stream, command_.index, *command_.part, launcher_.arena);
    while (!is_staging_ && next_ < instructions_.size()) {
      const std::size_t first = next_;
      const Instruction* probed = nullptr;
      for (; next_ < instructions_.size() && probed == nullptr; ++next_) {
        if (dumper_ && instructions_[next_].probe) probed = &instructions_[next_];
      }
      stream.submit([self = shared_from_this(), &stream, range = InstructionRange{first, next_}] {
        self->launch(stream, range);
      });
      if (probed != nullptr) inspect(stream, *probed);
    }
    return !is_staging_;
  }

  std::vector<Span::Node> take_nodes() { return std::move(nodes_); }

 private:
  void launch(memory::Stream& stream, InstructionRange range) {
    const bool times = tracer_.times_nodes(command_);
    const bool annotates = tracer_.annotates_nodes(command_);
    for (InstructionRange node{range.first, range.first}; node.end < range.end; node.first = node.end) {
      const graph::Origin origin = instructions_[node.first].origin;
      while (node.end < range.end && instructions_[node.end].origin == origin) ++node.end;
      if (times && (nodes_.empty() || nodes_.back().origin != origin))
        stream.stamp(nodes_.emplace_back(Span::Node{origin}).start);
      std::optional<trace::Range> nvtx_range;
      if (annotates && origin < std::ssize(tracer_.model_.nodes)) {
        nvtx_range.emplace(trace::Label{tracer_.model_.nodes[origin].name, trace::Activity::node,
                                        command_.task().stage, command_.part->micro_batch});
      }
      launcher_.launch(node);
    }
  }

  void inspect(memory::Stream& stream, const Instruction& instruction) {
    const graph::Probe& probe = command_.part->program->notes->probes[*instruction.probe];
    std::byte* data = launcher_.executor->address(instruction.output, *command_.part, launcher_.arena);
    std::byte* staging = launcher_.executor->probe_staging();
    if (staging != nullptr) {
      stream.copy(staging, std::exchange(data, staging), probe.type.bytes().count());
      is_staging_ = true;
    }
    stream.notify([self = shared_from_this(), &probe, data, staging] {
      self->dumper_->look(probe, Tensor{probe.type, std::shared_ptr<std::byte>{self, data}});
      if (staging != nullptr) self->is_staging_ = false;
    });
  }

  const WorkTracer& tracer_;
  const Command& command_;
  std::span<const Instruction> instructions_;
  Launcher launcher_;
  std::optional<TensorDumper> dumper_;
  std::vector<Span::Node> nodes_;
  bool has_begun_ = false;
  bool is_staging_ = false;
  std::size_t next_ = 0;
};

void WorkTracer::follow(Launcher launcher, Work& work) const {
  work.is_reusable = false;
  std::shared_ptr<NodeTracer> node_tracer;
  if (follows_nodes(work.command)) {
    node_tracer = std::make_shared<NodeTracer>(*this, work.command, std::move(launcher));
    work.action =
        Work::LaunchInParts{[node_tracer](memory::Stream& stream) { return node_tracer->resume(stream); }};
  }
  if (!work.command.trace_level().timed) return;
  work.finished = [this, node_tracer, finished = std::move(work.finished)](const Work& done,
                                                                           Interval interval) {
    const Command& command = done.command;
    observer_.record({command.batch->invocation->trace_context, plan_, command.part->program, command.kind,
                      command.index, command.part->micro_batch, interval,
                      node_tracer ? node_tracer->take_nodes() : std::vector<Span::Node>{}});
    if (finished) finished(done, interval);
  };
}

bool WorkTracer::follows_nodes(const Command& command) const {
  return command.kind == Command::Kind::run &&
         (annotates_nodes(command) || times_nodes(command) || inspects(command)) && command.task().pass;
}

bool WorkTracer::annotates_nodes(const Command& command) const {
  return command.trace_level().annotated && observer_.switches().nvtx == Observation::Nvtx::nodes;
}

bool WorkTracer::times_nodes(const Command& command) const {
  return command.trace_level().timed && !observer_.switches().trace.empty();
}

bool WorkTracer::inspects(const Command& command) const {
  return command.trace_level().dumped || observer_.switches().check_finite;
}

}  // namespace troupe::pipeline
