#include "pipeline/plan/generation.h"

#include "base/errors.h"
#include "base/log.h"
#include "base/text.h"
#include "kernels/pages.h"
#include "pipeline/compile/flow/precision.h"
#include "pipeline/compile/layout/replicas.h"

namespace troupe::pipeline {
namespace {

using kernels::page_tokens;

/// Shorter chunks of a prompt would hardly save memory.
constexpr std::int64_t batch_tokens_min = 8;

GeneratorOptions checked(const GeneratorOptions& limits, const PipelineOptions& options) {
  static constexpr std::int64_t size_max = std::int64_t{1} << 30;
  const auto require = [](std::string_view what, std::int64_t size, std::int64_t least) {
    if (size < least || size > size_max)
      refuse("{} must be from {} to {}, not {}", what, least, size_max, size);
  };
  require("the longest context", limits.max_context, 2);
  require("the number of sequences that run at once", limits.max_sequences, 1);
  require("the number of sequences that wait", limits.max_waiting, 0);
  require("the number of tokens in the cache", limits.cache_tokens, 0);
  require("the number of tokens in a micro-batch", limits.batch_tokens, 0);
  if (options.outputs.size() > 1)
    refuse("generation reads one output, the logits, but {} are named", options.outputs.size());
  return limits;
}

/// A third of its tokens are of prompts, which the output projection does not see.
graph::BatchShape usual_shape(const BatchShapes& shapes) {
  const std::int64_t decodes = std::min<std::int64_t>(shapes.largest().sampled, 8);
  return {decodes + decodes / 2, decodes};
}

double slowest_stage_seconds(const Dataflow& flow, const Plan& plan) {
  std::vector<double> seconds(plan.stage_count());
  for (const Dataflow::Operation& operation : flow.operations) {
    const int stage = plan.stage_of(operation.origin);
    seconds[stage] += plan.speed_of(stage).seconds(operation.cost);
  }
  return std::ranges::max(seconds);
}

/// How many pages would fit in place of the `page_count` that the state has. It is 0 if the rest does not
/// fit.
std::int64_t room_for_pages(const Fit& fit, const std::set<StateTensor>& state, std::int64_t page_count) {
  std::int64_t room = std::numeric_limits<std::int64_t>::max();
  for (int rank = 0; rank < std::ssize(fit.memory); ++rank) {
    Bytes page;
    Bytes rest = fit.memory[rank].total() - fit.memory[rank][memory::Use::pages];
    for (const StateTensor& tensor : state) {
      if (tensor.key.kind != StateKey::Kind::pages || fit.plan.rank_of(tensor.stage) != rank) continue;
      const Bytes own{tensor.type.bytes().count() / page_count};
      page += own;
      if (memory::aligned(own) != own) rest += Bytes{memory::alignment};
    }
    const Bytes capacity = *fit.plan.devices[rank].capacity;
    if (rest > capacity) return 0;
    if (page > Bytes{})
      room = std::min(room, static_cast<std::int64_t>((capacity - rest).count() / page.count()));
  }
  return fit.fits() ? std::max(room, page_count) : room;
}

}  // namespace

int GenerationPlan::busy_stage_count(int replica) const {
  return static_cast<int>(std::ranges::count_if(largest().program_of(0, replica)->tasks,
                                                [](const Task& task) { return !task.instructions.empty(); }));
}

struct GenerationPlanner::Search {
  PipelineOptions options;
  PlannerHints hints;
  std::int64_t context = 0;
  bool is_context_required = true;

  int replicas() const { return std::max(options.replicas, 1); }
  std::int64_t context_pages() const { return divide_up(context, page_tokens); }
};

GenerationPlanner::GenerationPlanner(std::shared_ptr<const graph::Model> model, PipelineOptions options,
                                     const GeneratorOptions& limits, ContextNeed need, PlannerHints hints,
                                     bool has_weights)
    : model_(std::move(model)),
      options_(std::move(options)),
      limits_(checked(limits, options_)),
      need_(need),
      hints_(std::move(hints)),
      instrumentation_(*model_, options_.observation),
      decoder_(*model_, {.output = options_.outputs.empty() ? "" : options_.outputs.front(),
                         .precision = options_.precision,
                         .context = limits.max_context,
                         .is_context_required = need == ContextNeed::exact,
                         .watched = instrumentation_.watched(),
                         .has_weights = has_weights}) {
  if (need != ContextNeed::any && pages_wanted() * page_tokens < decoder_.context())
    refuse("a cache of {} cannot hold a sequence of {}", counted(limits.cache_tokens, "token"),
           decoder_.context());
}

std::int64_t GenerationPlanner::pages_wanted() const {
  if (limits_.cache_tokens > 0) return divide_up(limits_.cache_tokens, page_tokens);
  const std::int64_t pages = limits_.max_sequences * divide_up(decoder_.context(), page_tokens);
  return std::min<std::int64_t>(pages + (limits_.prefix_cache ? prefix_tokens_min / page_tokens : 0),
                                INT32_MAX);
}

GenerationPlan GenerationPlanner::plan(std::vector<Device> devices) const {
  Search search{options_, hints_, std::min(decoder_.context(), pages_wanted() * page_tokens),
                need_ != ContextNeed::any};
  search.options.devices = std::move(devices);
  GenerationPlan chosen = plan(search);
  if (chosen.context < search.context)
    log::info("the memory has room for a context of only {} tokens", chosen.context);
  return chosen;
}

GenerationPlan GenerationPlanner::successor(const GenerationPlan& present, const Allotment& allotment) const {
  Search search{options_, hints_, present.context};
  search.options.devices = allotment.devices;
  search.options.replicas = allotment.replicas;
  search.options.cuts.clear();
  search.hints.stages.clear();
  search.hints.slowdowns = allotment.slowdowns;
  return plan(search);
}

GenerationPlan GenerationPlanner::plan(const Search& search) const {
  const std::vector<Device>& devices = search.options.devices;
  const bool has_host = std::ranges::count(devices, DeviceKind::host, &Device::kind) > 0;
  const std::int64_t most = std::min<std::int64_t>(
      has_host ? 128 : 512, std::max(limits_.max_sequences * search.context, batch_tokens_min));
  for (std::int64_t tokens = limits_.batch_tokens > 0 ? limits_.batch_tokens : most;; tokens /= 2) {
    const BatchShapes shapes{tokens, limits_.max_sequences,
                             divide_up<std::int64_t>(std::ssize(devices), search.replicas())};
    const bool is_last = limits_.batch_tokens > 0 || tokens / 2 < batch_tokens_min;
    const Fit fit = choose_cuts(search, shapes);
    if (!fit.fits() && !is_last) continue;

    Deployment largest{.rings = SlotRings{fit.plan}};
    largest.add(compile(shapes.largest(), 1, fit.plan));
    std::int64_t pages =
        std::min(pages_wanted(), room_for_pages({fit.plan, largest.memory(fit.plan)}, largest.state, 1));
    const std::int64_t least = search.is_context_required || !is_last ? search.context_pages() : 1;
    // The other programs may need a little more room than the largest does.
    GenerationPlan all = compile_all(fit.plan, shapes, std::max(pages, least));
    if (!all.fit.fits()) {
      pages = room_for_pages(all.fit, all.deployment->state, all.page_count);
      if (pages >= least) all = compile_all(fit.plan, shapes, pages);
    }
    all.context = std::min(search.context, all.page_count * page_tokens);
    if (all.fit.fits()) return all;
    if (is_last) {
      refuse_as_too_large(
          all.fit, fmt::format("the model with pages for {}", counted(all.page_count * page_tokens, "token")),
          "or give a shorter --max-context");
    }
  }
}

/// If none hold a context, those that come closest.
Fit GenerationPlanner::choose_cuts(const Search& search, const BatchShapes& shapes) const {
  Bytes page;
  for (const Dataflow smallest = flow_of({}, 1); const Dataflow::Buffer& buffer : smallest.buffers) {
    const auto* key = std::get_if<StateKey>(&buffer.source);
    if (key != nullptr && key->kind == StateKey::Kind::pages) page += buffer.size;
  }
  std::int64_t room = 0;
  for (const Device& device : search.options.devices)
    room += static_cast<std::int64_t>(device.capacity->count() / std::max<std::size_t>(page.count(), 1));
  for (std::int64_t pages = std::min(pages_wanted(), room / search.replicas());
       pages > search.context_pages(); pages = pages * 3 / 4) {
    if (std::optional<Fit> fit = fit_pages(search, shapes, pages, true); fit && fit->fits())
      return *std::move(fit);
  }
  return *fit_pages(search, shapes, search.context_pages(), false);
}

std::optional<Fit> GenerationPlanner::fit_pages(const Search& search, const BatchShapes& shapes,
                                                std::int64_t page_count, bool is_hasty) const {
  const Dataflow usual = flow_of(usual_shape(shapes), page_count);
  std::optional<Dataflow> largest;
  const auto measure = [&](const Plan& plan) {
    if (!largest) largest = flow_of(shapes.largest(), page_count);
    Fit fit = fit_of(compile_executable({.series = {{}}}, {&*largest, 1}, plan, hints_), plan, {});
    fit.seconds = slowest_stage_seconds(usual, plan);
    return fit;
  };
  return choose_serving_cuts(*model_, search.options, search.hints, usual, measure, usual.operations.size(),
                             is_hasty);
}

GenerationPlan GenerationPlanner::compile_all(const Plan& plan, const BatchShapes& shapes,
                                              std::int64_t page_count) const {
  GenerationPlan all{.shapes = shapes, .page_count = page_count};
  Deployment deployment{.rings = SlotRings{plan}};
  for (const graph::BatchShape shape : shapes.all())
    deployment.add(
        *(all.executables[shape] = std::make_shared<const Executable>(compile(shape, page_count, plan))));
  all.fit = fit_of(*all.executables.at(shapes.holding(usual_shape(shapes))), plan, {});
  all.fit.memory = deployment.memory(plan);
  all.deployment = std::make_shared<const Deployment>(std::move(deployment));
  return all;
}

Dataflow GenerationPlanner::flow_of(graph::BatchShape shape, std::int64_t page_count) const {
  Dataflow flow =
      with_precision(instrumentation_.flow(decoder_.graph(shape, page_count)), options_.precision);
  if (hints_.profile) hints_.profile->calibrate(flow, 1);
  return flow;
}

Executable GenerationPlanner::compile(graph::BatchShape shape, std::int64_t page_count,
                                      const Plan& plan) const {
  const Dataflow flow = flow_of(shape, page_count);
  return compile_executable({.series = {{}}}, {&flow, 1}, plan, hints_);
}

double GenerationPlanner::predict_seconds(const Plan& plan, const BatchShapes& shapes) const {
  const Dataflow flow = flow_of(usual_shape(shapes), 1);
  double slowest = 0;
  for (const Replica& replica : replicas_of(plan))
    slowest = std::max(slowest, slowest_stage_seconds(flow, replica.plan));
  return slowest;
}

double GenerationPlanner::predict_tokens_per_second(const GenerationPlan& plan) const {
  const std::int64_t decodes = plan.shapes.largest().sampled;
  const Dataflow flow = flow_of({decodes, decodes}, 1);
  double rate = 0;
  for (const Replica& replica : replicas_of(plan.fit.plan)) {
    // A sequence's next token waits for the last to have passed all stages.
    const std::int64_t sequences = std::min(limits_.max_sequences, decodes * replica.plan.stage_count());
    rate += static_cast<double>(sequences) / replica.plan.stage_count() /
            slowest_stage_seconds(flow, replica.plan);
  }
  return rate;
}

std::vector<CompileRequest> GenerationPlanner::compile_requests(const GenerationPlan& plan) const {
  std::vector<CompileRequest> requests;
  requests.reserve(plan.executables.size());
  for (const auto& [shape, executable] : plan.executables)
    requests.push_back({.programs = executable->programs,
                        .generation = BatchProgram{shape, decoder_.context(), plan.page_count}});
  return requests;
}

}  // namespace troupe::pipeline
