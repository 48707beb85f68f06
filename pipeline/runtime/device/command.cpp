#include "pipeline/runtime/device/command.h"

namespace troupe::pipeline {

trace::Label Command::label() const {
  return label_of(*part->program, kind, index, part->micro_batch, *batch->invocation->trace_context);
}

trace::Label label_of(const Program& program, Command::Kind kind, int index, std::int64_t micro_batch,
                      const TraceContext& trace_context) {
  using trace::Activity;
  if (trace_context.generates()) micro_batch = trace_context.number;
  if (kind == Command::Kind::run) {
    const Task& own = program.tasks[index];
    if (trace_context.generates()) {
      const bool is_prompt = trace_context.kind == TraceContext::Kind::prompt;
      return {fmt::format("{}{}{}", own.stage, is_prompt ? 'P' : 'D', micro_batch),
              is_prompt ? Activity::prompt : Activity::decode, own.stage, micro_batch};
    }
    if (!own.pass) return {fmt::format("{} update", own.stage), Activity::update, own.stage, micro_batch};
    constexpr std::array activities{Activity::forward, Activity::input_gradient, Activity::weight_gradient,
                                    Activity::backward};
    return {fmt::format("{}{}{}", own.stage, letter_of(*own.pass), micro_batch),
            activities.at(static_cast<std::size_t>(*own.pass)), own.stage, micro_batch};
  }
  const auto party = [](int stage) { return stage == caller ? "caller" : std::to_string(stage); };
  const Transfer& transfer = program.transfers[index];
  const bool sends = kind == Command::Kind::send;
  return {fmt::format("{} {}>{} #{}", sends ? "send" : "receive", party(transfer.from), party(transfer.to),
                      micro_batch),
          sends ? Activity::send : Activity::receive, sends ? transfer.from : transfer.to, micro_batch};
}

}  // namespace troupe::pipeline
