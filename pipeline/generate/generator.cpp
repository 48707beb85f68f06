#include "troupe/generator.h"

#include <thread>

#include "base/log.h"
#include "kernels/pages.h"
#include "memory/devices.h"
#include "model/composed_model.h"
#include "pipeline/generate/generation_job.h"
#include "pipeline/job/plan_advice.h"
#include "troupe/planning.h"

namespace troupe {
namespace {

/// The graph of a model with rotary positions does not say how many it was trained for.
constexpr std::int64_t default_context = 4096;

pipeline::GenerationJob::Setup setup_of(const pipeline::JobContext& context, GeneratorOptions limits) {
  const auto need = limits.max_context != 0 ? pipeline::ContextNeed::exact : pipeline::ContextNeed::any;
  if (limits.max_context == 0) limits.max_context = default_context;
  return {
      context.model, context.options, limits, need, context.planner_io.hints(), context.membership.peers()};
}

bool has_weights(const graph::Model& model) try {
  model.check_weights();
  return true;
} catch (const Refusal&) {
  return false;
}

}  // namespace

class Generator::Implementation {
 public:
  Implementation(const Model& model, PipelineOptions options, const GeneratorOptions& limits)
      : context_(model, std::move(options), nullptr), job_(setup_of(context_, limits)) {
    const auto plan = job_.plan();
    context_.planner_io.write(context_.options, plan->fit.plan, plan->largest(), *plan->deployment);
    job_.load();
    started_ = std::chrono::steady_clock::now();
    watcher_ =
        context_.watch_devices([this](std::vector<Device> devices) { job_.set_devices(std::move(devices)); });
  }

  ~Implementation() {
    try {
      write_observations();
    } catch (const std::exception& error) {
      log::warning("the report, the trace or the page was not written: {}", error.what());
    }
  }

  void close() {
    if (pipeline::SerialQueue::is_current_thread())
      refuse("a callback cannot close a generator, which waits for callbacks");
    const std::lock_guard lock{closing_mutex_};
    job_.finish();
    watcher_ = {};
    job_.close();
    write_observations();
  }

  void set_devices(std::vector<Device> devices) {
    job_.set_devices(context_.membership.or_default(std::move(devices)));
  }
  pipeline::GenerationJob& job() { return job_; }

 private:
  void write_observations() {
    std::optional<pipeline::ObservationFiles>& files = context_.observation_files;
    if (!files || !files->wants_any()) return;
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - started_;
    files->write(job_.report(seconds.count()), job_.observer().recording());
    files.reset();
  }

  pipeline::JobContext context_;
  pipeline::GenerationJob job_;
  std::chrono::steady_clock::time_point started_;
  std::mutex closing_mutex_;
  std::jthread watcher_;
};

Generator::Generator(const std::filesystem::path& onnx_file, PipelineOptions options,
                     const GeneratorOptions& limits)
    : Generator(Model{onnx_file, {.inference_only = true}}, std::move(options), limits) {}

Generator::Generator(const Model& model, PipelineOptions options, const GeneratorOptions& limits)
    : implementation_(std::make_unique<Implementation>(model, std::move(options), limits)) {}

void Generator::follow(const Model& model, const PipelineOptions& options) {
  pipeline::follow_inference(model, options, pipeline::generation_follower);
}

Generator::~Generator() = default;
Generator::Generator(Generator&&) noexcept = default;
Generator& Generator::operator=(Generator&&) noexcept = default;

void Generator::submit(std::vector<TokenId> prompt, GenerationOptions options, TokenCallback on_token,
                       EndCallback on_end) {
  if (!on_end) refuse("a sequence needs a callback for its end");
  implementation_->job().submit(std::move(prompt), std::move(options), std::move(on_token),
                                std::move(on_end));
}

std::future<Generation> Generator::submit(std::vector<TokenId> prompt, GenerationOptions options,
                                          TokenCallback on_token) {
  const auto promise = std::make_shared<std::promise<Generation>>();
  std::future<Generation> future = promise->get_future();
  submit(std::move(prompt), std::move(options), std::move(on_token),
         [promise](const std::exception_ptr& error, Generation generation) {
           error ? promise->set_exception(error) : promise->set_value(std::move(generation));
         });
  return future;
}

void Generator::close() { implementation_->close(); }
void Generator::set_devices(std::vector<Device> devices) { implementation_->set_devices(std::move(devices)); }

std::int64_t Generator::max_context() const { return implementation_->job().context(); }
std::int64_t Generator::vocabulary_size() const { return implementation_->job().vocabulary(); }
GeneratorStatistics Generator::statistics() const { return implementation_->job().statistics(); }

PlanSummary make_plan(const Model& model, const PipelineOptions& options, const GeneratorOptions& limits) {
  pipeline::JobContext context{model, pipeline::without_ranks(options), nullptr};
  const pipeline::GenerationJob::Setup setup = setup_of(context, limits);
  const pipeline::GenerationPlanner planner{setup.model, setup.options, setup.limits,
                                            setup.need,  setup.hints,   has_weights(*setup.model)};
  std::map<int, pipeline::GenerationPlan> by_replicas;
  const auto keep = [&](pipeline::GenerationPlan plan) -> const pipeline::GenerationPlan& {
    const int replicas = plan.fit.plan.replica_count();
    return by_replicas.emplace(replicas, std::move(plan)).first->second;
  };
  const auto make = [&] {
    const auto& plan = keep(planner.plan(memory::resolve_devices(setup.options.devices, false)));
    context.planner_io.write(context.options, plan.fit.plan, plan.largest(), *plan.deployment);
    return pipeline::generation_report(*context.model, plan, limits);
  };
  const auto with_replicas = [&](int replicas) {
    if (by_replicas.empty()) refuse("copies of a pipeline need more memory than it does");
    const pipeline::GenerationPlan& single = by_replicas.at(1);
    return keep(planner.successor(single, {.devices = single.fit.plan.devices, .replicas = replicas})).fit;
  };
  const auto cache_tokens = [&](const pipeline::Fit& fit) {
    return std::to_string(by_replicas.at(fit.plan.replica_count()).page_count * kernels::page_tokens);
  };
  const auto rate = [&](const pipeline::Fit& fit) {
    return fmt::format("{:.0f}", planner.predict_tokens_per_second(by_replicas.at(fit.plan.replica_count())));
  };
  return plan_with_advice(
      context, make,
      {.with_replicas = with_replicas, .columns = {{"cache tokens each", cache_tokens}, {"tokens/s", rate}}});
}

}  // namespace troupe
