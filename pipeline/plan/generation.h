#pragma once

#include "graph/decoder/decoder.h"
#include "pipeline/plan/batch_shapes.h"
#include "pipeline/plan/serving.h"
#include "troupe/generation_options.h"

namespace troupe::pipeline {

/// The cuts, the pages and every program of a generator.
struct GenerationPlan {
  Fit fit;
  BatchShapes shapes;
  std::int64_t page_count = 0;  ///< Of each replica.
  std::int64_t context = 0;     ///< The decoder's, or less if the pages cannot hold that.
  std::map<graph::BatchShape, std::shared_ptr<const Executable>> executables;
  std::shared_ptr<const Deployment> deployment;

  const Executable& largest() const { return *executables.at(shapes.largest()); }

  /// Those of a replica that compute anything.
  int busy_stage_count(int replica) const;
};

/// How much of a context the caller insists on.
enum class ContextNeed : std::uint8_t {
  exact,        ///< All of it.
  model_bound,  ///< As much as the model takes, which the memory must hold.
  any,          ///< As much as the model takes and the memory holds.
};

/// Beyond what running sequences can use, pages keep prompts of at least this many tokens for the prefix
/// cache.
inline constexpr std::int64_t prefix_tokens_min = 4096;

/// Derives a model's decoder, and plans it for any devices. It touches none.
class GenerationPlanner {
 public:
  /// `limits` has a context. Throws Refusal for a model that is not proved causal, or for a bad limit.
  GenerationPlanner(std::shared_ptr<const graph::Model> model, PipelineOptions options,
                    const GeneratorOptions& limits, ContextNeed need, PlannerHints hints,
                    bool has_weights = true);

  const graph::Decoder& decoder() const { return decoder_; }

  /// The fastest cuts that leave most of the room for pages that any would, and then all the pages that fit.
  /// The devices have been resolved. Throws DoesNotFit unless the pages hold the context that is needed.
  GenerationPlan plan(std::vector<Device> devices) const;

  /// Likewise, to take the place of `present`, whose context it keeps.
  GenerationPlan successor(const GenerationPlan& present, const Allotment& allotment) const;

  /// The slowest stage's time for a usual micro-batch.
  double predict_seconds(const Plan& plan, const BatchShapes& shapes) const;

  /// Of all replicas, while each decodes as many sequences as may run at once.
  double predict_tokens_per_second(const GenerationPlan& plan) const;

  std::vector<CompileRequest> compile_requests(const GenerationPlan& plan) const;
  Executable compile(graph::BatchShape shape, std::int64_t page_count, const Plan& plan) const;

 private:
  struct Search;

  GenerationPlan plan(const Search& search) const;
  Dataflow flow_of(graph::BatchShape shape, std::int64_t page_count) const;
  Fit choose_cuts(const Search& search, const BatchShapes& shapes) const;
  std::optional<Fit> fit_pages(const Search& search, const BatchShapes& shapes, std::int64_t page_count,
                               bool is_hasty) const;
  GenerationPlan compile_all(const Plan& plan, const BatchShapes& shapes, std::int64_t page_count) const;
  std::int64_t pages_wanted() const;

  std::shared_ptr<const graph::Model> model_;
  PipelineOptions options_;
  GeneratorOptions limits_;
  ContextNeed need_;
  PlannerHints hints_;
  Instrumentation instrumentation_;
  graph::Decoder decoder_;
};

}  // namespace troupe::pipeline
