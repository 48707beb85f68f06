// Prompts from files, and their tokens to a file.

#include <unordered_map>

#include "base/log.h"
#include "base/text.h"
#include "io/tensor_writer.h"
#include "pipeline/generate/generation_job.h"
#include "pipeline/generate/prompt_file.h"
#include "pipeline/job/job_context.h"

namespace troupe {
namespace pipeline {
namespace {

/// The file says how much room is needed, so none is planned beyond that.
GenerationJob::Setup setup_for(const JobContext& context, const PromptFile& prompts, std::int64_t new_tokens,
                               GeneratorOptions limits) {
  constexpr std::int64_t new_tokens_max = 1 << 24;
  if (new_tokens < 1 || new_tokens > new_tokens_max)
    refuse("max_new_tokens must be from 1 to {}, not {}", new_tokens_max, new_tokens);
  if (prompts.count() == 0) refuse("input_ids has no rows");
  std::int64_t longest = 1;
  prompts.for_each([&](std::int64_t /*row*/, const std::vector<TokenId>& prompt) {
    longest = std::max(longest, std::ssize(prompt));
  });
  const ContextNeed need = limits.max_context != 0 ? ContextNeed::exact : ContextNeed::model_bound;
  if (limits.max_context == 0) limits.max_context = longest + new_tokens;
  limits.max_sequences = std::min(limits.max_sequences, prompts.count());
  limits.max_waiting = std::max<std::int64_t>(limits.max_sequences, 1);
  return {
      context.model, context.options, limits, need, context.planner_io.hints(), context.membership.peers()};
}

/// Keeps the job's queue full, and writes each row as it ends.
class FileGeneration : Immovable {
 public:
  FileGeneration(const std::filesystem::path& output_file, const PromptFile& prompts,
                 const GenerationOptions& options, const GenerationListener& listener)
      : prompts_(prompts),
        options_(options),
        listener_(listener),
        writer_(output_file, {{"tokens", {ElementType::int64, {prompts.count(), options.max_new_tokens}}},
                              {"lengths", {ElementType::int64, {prompts.count()}}}}),
        first_token_seconds_(prompts.count()) {}

  /// A sequence that fails alone keeps the tokens that it had, and the first such error is returned.
  std::exception_ptr run(GenerationJob& job, std::int64_t queue_length) {
    started_ = std::chrono::steady_clock::now();
    std::unordered_map<std::uint64_t, std::uint64_t> repeats;
    prompts_.for_each([&](std::int64_t row, std::vector<TokenId> prompt) {
      await_fewer_than(queue_length, row);
      GenerationOptions options = options_;
      if (options.temperature != 0) options.seed += repeats[hash_of(prompt)]++ * 0x9e3779b97f4a7c15U;
      job.submit(std::move(prompt), std::move(options), nullptr,
                 [this, row, waited = seconds()](const std::exception_ptr& error, Generation generation) {
                   generation.first_token_seconds += waited;
                   finish(row, error, std::move(generation));
                 });
    });
    await_fewer_than(1, prompts_.count());
    return first_error_;
  }

  double seconds() const {
    return std::chrono::duration<double>{std::chrono::steady_clock::now() - started_}.count();
  }

  void commit() {
    writer_.commit();
    if (cut_count_ > 0) log::warning("{} filled the context, and ended early", counted(cut_count_, "row"));
  }

  const std::vector<double>& first_token_seconds() const { return first_token_seconds_; }

 private:
  void await_fewer_than(std::int64_t count, std::int64_t submitted) {
    std::unique_lock lock{mutex_};
    changed_.wait(lock, [&] { return submitted - finished_count_ < count; });
    if (write_error_) std::rethrow_exception(write_error_);
  }

  void finish(std::int64_t row, const std::exception_ptr& error, Generation generation) {
    const std::lock_guard lock{mutex_};
    changed_.notify_one();
    ++finished_count_;
    if (error && !first_error_) first_error_ = with_context(error, fmt::format("row {}", row));
    first_token_seconds_[row] = generation.first_token_seconds;
    cut_count_ += generation.ending == Generation::Ending::context ? 1 : 0;
    try {
      const std::int64_t length = std::ssize(generation.tokens);
      generation.tokens.resize(options_.max_new_tokens, -1);
      const std::span tokens = std::as_bytes(std::span{generation.tokens});
      writer_.write("tokens", row * tokens.size(), tokens);
      writer_.write("lengths", row * sizeof length, std::as_bytes(std::span{&length, 1}));
      if (listener_.progressed) listener_.progressed(finished_count_, prompts_.count());
    } catch (...) {
      write_error_ = std::current_exception();
    }
  }

  const PromptFile& prompts_;
  const GenerationOptions& options_;
  const GenerationListener& listener_;
  io::TensorWriter writer_;
  std::chrono::steady_clock::time_point started_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::int64_t finished_count_ = 0;
  std::int64_t cut_count_ = 0;
  std::vector<double> first_token_seconds_;
  std::exception_ptr first_error_;
  std::exception_ptr write_error_;
};

}  // namespace
}  // namespace pipeline

GenerationResult Generator::run(const Model& model, const Dataset& prompts,
                                const std::filesystem::path& output_file, const GenerationOptions& generation,
                                const PipelineOptions& options, const GeneratorOptions& limits,
                                const GenerationListener& listener) {
  using namespace pipeline;
  JobContext context{model, options, nullptr,
                     modeling::FileGuard{}.reads(prompts).writes("--output", output_file)};
  const PromptFile rows{prompts};
  const GenerationJob::Setup setup = setup_for(context, rows, generation.max_new_tokens, limits);
  FileGeneration file{output_file, rows, generation, listener};  // It outlives the job's callbacks.
  GenerationJob job{setup};
  // Nothing is computed until all is known to be acceptable.
  const auto check = [&](std::vector<TokenId> prompt) {
    return Sequence{std::move(prompt), generation, job.context(), job.vocabulary()};
  };
  check({0});
  rows.for_each([&](std::int64_t /*row*/, std::vector<TokenId> prompt) { check(std::move(prompt)); });
  const auto plan = job.plan();
  context.planner_io.write(context.options, plan->fit.plan, plan->largest(), *plan->deployment);
  job.load();
  if (listener.planned) listener.planned(context.summary_of(job.report()));

  std::jthread watcher =
      context.watch_devices([&](std::vector<Device> devices) { job.set_devices(std::move(devices)); });
  const std::exception_ptr error =
      file.run(job, setup.limits.max_sequences * plan->fit.plan.replica_count() + setup.limits.max_waiting);
  const GenerationResult result{static_cast<const TokenCounts&>(job.statistics()), file.seconds()};
  watcher = {};
  if (const std::exception_ptr failure = job.failure()) {
    context.observation_files->salvage(*context.model, job.observer().recording());
    std::rethrow_exception(failure);
  }
  file.commit();
  job.close();
  Report report = job.report(result.seconds);
  report.generation->first_token_seconds = file.first_token_seconds();
  for (const Rebalance& rebalance : report.measured->rebalances) {
    if (listener.rebalanced) listener.rebalanced(describe(rebalance, "micro-batch"));
  }
  context.observation_files->write(report, job.observer().recording());
  if (error) std::rethrow_exception(error);
  return result;
}

}  // namespace troupe
