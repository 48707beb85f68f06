#include "pipeline/runtime/stage/tensor_dumper.h"

#include "base/log.h"
#include "base/text.h"
#include "io/tensor_writer.h"
#include "pipeline/runtime/stage/executor.h"
#include "pipeline/runtime/stage/tensor_summary.h"

namespace troupe::pipeline {
namespace {

std::string role_of(const graph::Probe& probe) {
  constexpr std::array roles{"input", "output", "gradient of output", "gradient of input"};
  return fmt::format("{} {}", roles.at(static_cast<std::size_t>(probe.role)), probe.position);
}

/// Letters and digits, with a dash for anything else.
std::string file_safe(std::string_view text) {
  constexpr std::size_t length_max = 80;
  std::string safe;
  for (const char letter : text.substr(0, length_max)) {
    const bool is_plain = (letter >= '0' && letter <= '9') || (letter >= 'a' && letter <= 'z') ||
                          (letter >= 'A' && letter <= 'Z');
    safe += is_plain ? letter : '-';
  }
  return safe;
}

}  // namespace

void TensorDumper::look(const graph::Probe& probe, const Tensor& tensor) {
  Invocation& invocation = *command_.batch->invocation;
  if (invocation.has_failed()) return;
  try {
    if (command_.trace_level().dumped && command_.part->program->notes->dumped[probe.subject])
      dump(probe, tensor);
    if (observer_.switches().check_finite) check(probe, tensor);
    if (!probe.ends_group) return;
    // One call, so that devices do not interleave their lines.
    if (!text_.empty()) fmt::print("{}\n{}", heading(probe), std::exchange(text_, {}));
    causes_are_finite_ = true;
    if (!complaint_.empty()) throw Error{complaint_};
  } catch (...) {
    invocation.fail(std::current_exception());
  }
}

void TensorDumper::dump(const graph::Probe& probe, const Tensor& tensor) {
  text_ += fmt::format("  {} {}: {}\n    {}\n", role_of(probe), quote(probe.name), to_string(tensor.type()),
                       ends_of(tensor));
  if (!tensor.bytes().empty()) text_ += fmt::format("    {}\n", statistics_of(tensor));
  if (observer_.switches().dump_folder.empty()) return;
  const std::filesystem::path path = observer_.switches().dump_folder / file_name(probe);
  save_tensors(path, {{"tensor", tensor}});
  text_ += fmt::format("    saved as {}\n", printable(path.string()));
}

/// Models make infinities on purpose, in masks, and some then make NaNs and discard them. So a NaN that comes
/// of those is only reported.
void TensorDumper::check(const graph::Probe& probe, const Tensor& tensor) {
  const NonFinite found = count_non_finite(tensor);
  if (probe.is_cause()) {
    causes_are_finite_ = causes_are_finite_ && found.nans + found.infinities == 0;
    return;
  }
  if (found.nans == 0 || !complaint_.empty()) return;
  const std::string finding =
      fmt::format("{} {} has {} among {}", role_of(probe), quote(probe.name), counted(found.nans, "NaN"),
                  counted(element_count(tensor.shape()), "value"));
  if (causes_are_finite_) {
    complaint_ =
        fmt::format("{}: {}, though {} finite; --dump with the node's name shows them", heading(probe),
                    finding, probe.is_backward() ? "the gradients of its outputs are" : "its inputs are");
  } else if (observer_.is_first_warning()) {
    log::warning("{}: {}, but what the node was given is not finite either", heading(probe), finding);
  }
}

std::string TensorDumper::heading(const graph::Probe& probe) const {
  return fmt::format("{}, {}, {}, micro-batch {}, {}", describe_node(model_, probe.subject),
                     probe.is_backward() ? "backward" : "forward",
                     printable(command_.batch->invocation->trace_context->title()),
                     command_.part->micro_batch, place_);
}

/// The numbers alone make it unique. The node's name is there for people.
std::string TensorDumper::file_name(const graph::Probe& probe) const {
  const TraceContext& trace_context = *command_.batch->invocation->trace_context;
  return fmt::format("{}_micro-{}_node-{}_{}_{}.npy",
                     file_safe(TraceContext{trace_context.kind, trace_context.number}.title()),
                     command_.part->micro_batch, probe.subject, file_safe(model_.nodes[probe.subject].name),
                     file_safe(role_of(probe)));
}

}  // namespace troupe::pipeline
