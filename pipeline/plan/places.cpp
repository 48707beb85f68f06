#include "pipeline/plan/places.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "base/errors.h"
#include "base/log.h"
#include "base/text.h"

namespace troupe::pipeline {
namespace {

using graph::Origin;

/// Where memory binds, the search for cuts is quadratic in their number.
constexpr std::size_t places_max = 2400;

/// For each node, the nearest place at or before it that lies inside no fused operation.
std::vector<Origin> possible_cuts(const Dataflow& flow, Origin node_count) {
  std::vector<int> spans_opened(node_count + 2);
  for (const graph::FusedSpan& span : flow.fused) {
    ++spans_opened[span.first + 1];
    --spans_opened[span.last + 1];
  }
  std::vector<Origin> cuts(node_count + 1);
  for (int node = 1, open = 0; node <= node_count; ++node) {
    open += spans_opened[node];
    cuts[node] = open > 0 ? cuts[node - 1] : node;
  }
  return cuts;
}

/// By node: the bytes that the forward pass would send across a cut there.
std::vector<std::int64_t> crossing_bytes(const Dataflow& flow, Origin node_count) {
  std::vector<Origin> last_readers(flow.buffers.size());
  for (const Dataflow::Operation& operation : flow.operations) {
    for (const auto [buffer, offset] : operation.inputs)
      last_readers[buffer] = std::max(last_readers[buffer], operation.origin);
  }
  std::vector<std::int64_t> bytes(node_count + 1);
  for (const Dataflow::Operation& operation : flow.operations) {
    if (operation.backward || operation.floating || last_readers[operation.output] <= operation.origin)
      continue;
    const auto size = static_cast<std::int64_t>(flow.buffers[operation.output].size.count());
    bytes[operation.origin + 1] += size;
    bytes[last_readers[operation.output] + 1] -= size;
  }
  std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
  return bytes;
}

/// A node, or else the first that a module computes with. An exporter may put a module's constants far
/// earlier.
Origin node_named(const graph::Model& model, const Dataflow& flow, const std::string& name) {
  const auto found = std::ranges::find(model.nodes, name, &graph::ModelNode::name);
  if (found != model.nodes.end()) return static_cast<Origin>(found - model.nodes.begin());
  const std::vector<Origin> possible = possible_cuts(flow, static_cast<Origin>(model.nodes.size()));
  for (const Dataflow::Operation& operation : flow.operations) {
    if (operation.floating || operation.backward || operation.origin >= std::ssize(model.nodes)) continue;
    if ((model.nodes[operation.origin].module_path + '.').starts_with(name + '.') && !name.empty())
      return possible[operation.origin];
  }
  refuse("cannot cut at {}: the model has no such node or module; `troupe plan --report` lists their names",
         quote(name));
}

}  // namespace

Origin settle_cut(const graph::Model& model, const Dataflow& flow, Origin node) {
  if (node == std::ssize(model.nodes)) return node;
  const Origin cut = possible_cuts(flow, static_cast<Origin>(model.nodes.size()))[node];
  if (cut != node) {
    log::warning("{} lies inside a fused operation, so the cut moves to its start, {}",
                 quote(model.nodes[node].name), quote(model.nodes[cut].name));
  }
  return cut;
}

std::vector<Origin> find_cuts(const graph::Model& model, const Dataflow& flow,
                              std::span<const std::string> names, int stage_count) {
  std::set<Origin> cuts;
  for (const std::string& name : names) {
    cuts.insert(settle_cut(model, flow, node_named(model, flow, name)));
  }
  if (names.empty() && std::ssize(model.cuts) >= stage_count) {
    log::warning("the model is annotated with {} stages and the devices hold {}, so troupe chooses the cuts",
                 model.cuts.size() + 1, stage_count);
  } else if (names.empty()) {
    for (const Origin node : model.cuts) cuts.insert(settle_cut(model, flow, node));
  }
  cuts.erase(0);
  if (std::ssize(cuts) >= stage_count) {
    refuse("{} would make {} stages, but the devices hold {}; give fewer cuts or more devices",
           counted(cuts.size(), "cut"), cuts.size() + 1, stage_count);
  }
  return {cuts.begin(), cuts.end()};
}

std::vector<Origin> places_worth_cutting(const Dataflow& flow, Origin node_count, bool has_pins) {
  const std::vector<Origin> possible = possible_cuts(flow, node_count);
  const Speed speed = Speed::of({});
  std::map<Origin, double> seconds;
  for (const Dataflow::Operation& operation : flow.operations) {
    if (!operation.floating) seconds[possible[operation.origin]] += speed.seconds(operation.cost);
  }
  std::vector<double> slowest_first;
  slowest_first.reserve(seconds.size());
  for (const auto& [place, taken] : seconds) slowest_first.push_back(taken);
  std::ranges::sort(slowest_first, std::greater{});
  const double heavy = seconds.size() > places_max && !has_pins ? slowest_first[places_max - 1] : 0;

  const std::vector<std::int64_t> bytes = crossing_bytes(flow, node_count);
  std::vector<Origin> places;
  for (bool follows_heavy = true; const auto& [place, taken] : seconds) {
    if (std::exchange(follows_heavy, taken >= heavy)) places.push_back(place);
    if (places.size() > 1 && bytes[place] < bytes[places.back()]) places.back() = place;
  }
  return places;
}

}  // namespace troupe::pipeline
