#include "pipeline/compile/flow/recomputation.h"

#include <algorithm>
#include <array>
#include <limits>
#include <ranges>

#include "base/errors.h"
#include "base/text.h"

namespace troupe::pipeline {
namespace {

constexpr std::array<std::string_view, 3> recomputation_names{"none", "cheap", "all"};

/// The most bytes that are worth moving to spare one. It rules out reductions, whose outputs are small.
constexpr double traffic_max = 8;

bool is_light(const Dataflow::Operation& operation) {
  return !operation.backward && !operation.floating && !operation.call.routine &&
         operation.cost.matrix_operations == 0;
}

/// By buffer: whether the backward pass has it without recomputing anything.
std::vector<bool> find_kept(const Dataflow& flow) {
  std::vector<bool> is_kept(flow.buffers.size());
  for (int buffer = 0; buffer < std::ssize(flow.buffers); ++buffer) {
    is_kept[buffer] =
        flow.state(buffer) != nullptr || std::holds_alternative<graph::Literal>(flow.buffers[buffer].source);
  }
  for (const Dataflow::Operation& operation : flow.operations) {
    if (operation.floating) is_kept[operation.output] = true;
    if (!operation.backward) continue;
    for (const Dataflow::Access& input : operation.inputs) is_kept[input.buffer] = true;
  }
  return is_kept;
}

}  // namespace

Recomputation parse_recomputation(std::string_view name) {
  const auto* found = std::ranges::find(recomputation_names, lower_case(name));
  if (found == recomputation_names.end())
    refuse("a stage recomputes none, cheap or all, not {}", quote(name));
  return static_cast<Recomputation>(found - recomputation_names.begin());
}

std::string_view to_string(Recomputation recomputation) {
  return recomputation_names.at(static_cast<std::size_t>(recomputation));
}

Dataflow with_cheap_operations_marked(Dataflow flow) {
  const std::vector<bool> is_kept = find_kept(flow);
  // By buffer: the bytes that move to get it from kept values.
  std::vector<double> traffic(flow.buffers.size(), std::numeric_limits<double>::infinity());
  for (Dataflow::Operation& operation : flow.operations) {
    if (!is_light(operation) || flow.state(operation.output) != nullptr) continue;
    double& moved = traffic[operation.output] = operation.cost.bytes_moved;
    for (const Dataflow::Access& input : operation.inputs)
      moved += is_kept[input.buffer] ? 0 : traffic[input.buffer];
    operation.cheap = is_kept[operation.output] &&
                      moved <= traffic_max * static_cast<double>(flow.buffers[operation.output].size.count());
  }
  // Then the steps that lead to those, which nothing keeps.
  for (const Dataflow::Operation& operation : flow.operations | std::views::reverse) {
    for (const Dataflow::Access& input : operation.inputs) {
      if (operation.cheap && !is_kept[input.buffer])
        flow.operations[flow.index_of(*flow.producer(input.buffer))].cheap = true;
    }
  }
  return flow;
}

}  // namespace troupe::pipeline
