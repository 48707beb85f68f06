#include "pipeline/train/trainer.h"

#include <cstring>
#include <numeric>
#include <ranges>

namespace troupe::pipeline {
namespace {

/// Feeds a round's micro-batches, and adds up their losses.
class RoundJob final : public Job {
 public:
  struct Feed {
    Examples examples;
    std::int64_t first_row = 0;
    std::vector<std::int64_t> rows;
    std::vector<Tensors> loss_scales;
    std::uint64_t seed = 0;
    std::int64_t step = 0;
    double learning_rate = 0;
  };

  explicit RoundJob(Feed feed)
      : feed_(std::move(feed)), starts_(feed_.rows.size()), losses_(feed_.rows.size()) {
    std::exclusive_scan(feed_.rows.begin(), feed_.rows.end(), starts_.begin(), feed_.first_row);
  }

  std::future<StepResult> result() { return promise_.get_future(); }

  Tensor input(std::int64_t micro_batch, const std::string& name) override {
    if (name.starts_with(graph::loss_scale_input)) return feed_.loss_scales[micro_batch].at(name);
    if (name == graph::random_key_input) return random_key(feed_.seed, feed_.step, starts_[micro_batch]);
    if (name == update_settings_input) {
      return Tensor::of<double>({3}, {feed_.learning_rate, static_cast<double>(feed_.step + 1), 1});
    }
    const io::StoredTensor& tensor = feed_.examples.tensors.at(name);
    return feed_.examples.batch.has(name)
               ? io::load_rows(tensor, starts_[micro_batch], feed_.rows[micro_batch])
               : io::load(tensor);
  }

  void output(std::int64_t micro_batch, const std::string& /*name*/,
              std::span<const std::byte> bytes) override {
    const auto read = [&](auto number) {
      return std::memcpy(&number, bytes.data(), sizeof number), static_cast<double>(number);
    };
    losses_[micro_batch] = bytes.size() == sizeof(float) ? read(0.0F) : read(0.0);
  }

  void finish(std::exception_ptr error) override {
    if (error) {
      promise_.set_exception(error);
    } else {
      promise_.set_value(
          {std::accumulate(losses_.begin(), losses_.end(), 0.0), std::chrono::steady_clock::now()});
    }
  }

 private:
  Feed feed_;
  std::vector<std::int64_t> starts_;
  std::vector<double> losses_;
  std::promise<StepResult> promise_;
};

std::future<StepResult> perform(Engine& engine, const Round& round, const Occasion& occasion,
                                RoundJob::Feed feed) {
  const auto job = std::make_shared<RoundJob>(std::move(feed));
  *job->occasion = occasion;
  std::future<StepResult> result = job->result();
  engine.perform({job, round.itinerary});
  return result;
}

Outline outline_of(const Examples& examples) {
  Outline outline;
  for (const auto& [name, tensor] : examples.tensors) {
    outline.types[name] = tensor.type;
    if (!examples.batch.has(name)) outline.values[name] = io::load(tensor);
  }
  return outline;
}

}  // namespace

Trainer::Trainer(Setup setup, actors::Runtime& runtime)
    : setup_(std::move(setup)),
      engine_(setup_.model, plan().fit.plan, setup_.timeout, runtime, setup_.observer, setup_.peers) {
  engine_.install({plan().programs, plan().arenas, std::move(setup_.initial_state), briefing()});
  setup_.resumes = false;
  engine_.drain();
}

Briefing Trainer::briefing() const {
  if (!setup_.peers) return {};
  const auto& [objective, examples, evaluation, choices] = setup_.premises.value();
  return {
      {{outline_of(*examples), evaluation != nullptr ? std::optional{outline_of(*evaluation)} : std::nullopt,
        choices.batch_size, objective->precision(), plan().programs}},
      setup_.resumes ? objective->changed() : std::vector<bool>{}};
}

std::future<StepResult> Trainer::step(Examples batch, std::int64_t number, double learning_rate) {
  rebalancer_.review(statistics());
  setup_.next_step = number + 1;
  const Round& round = plan().step;
  std::vector<Tensors> scales = plan().step_loss->scales(batch, round.rows);
  return perform(engine_, round, {Occasion::Kind::step, number},
                 {std::move(batch), 0, round.rows, std::move(scales), setup_.seed, number, learning_rate});
}

Rebalancer::Proposal Trainer::propose(std::vector<Device> devices, std::vector<double> slowdowns) {
  if (!setup_.premises) refuse("this trainer was given a fixed plan");
  require_movable(*setup_.model);
  auto [objective, examples, evaluation, choices] = *setup_.premises;
  choices.devices = std::move(devices);
  choices.guidance.slowdowns = std::move(slowdowns);
  choices.micro_batches = static_cast<int>(plan().step.rows.size());
  const auto next = std::make_shared<TrainingPlan>(plan_training(*objective, *examples, evaluation, choices));
  return {next->fit.plan, [this, next](const Trigger& trigger) {
            setup_.plan = std::move(*next);
            engine_.replace({plan().fit.plan,
                             {plan().programs, plan().arenas, initial_state(setup_.model), briefing()},
                             trigger,
                             setup_.next_step});
          }};
}

double Trainer::predict_seconds(const Plan& plan) const {
  const auto& [objective, examples, evaluation, choices] = *setup_.premises;
  return lay_out_training(*objective, *examples, evaluation, choices, plan).fit.seconds;
}

double Trainer::evaluate(const Examples& examples) {
  std::vector<std::int64_t> all_rows;
  for (const Round& round : plan().evaluation)
    all_rows.insert(all_rows.end(), round.rows.begin(), round.rows.end());
  const std::vector<Tensors> scales = plan().evaluation_loss->scales(examples, all_rows);

  double loss = 0;
  std::int64_t first_row = 0;
  std::future<StepResult> previous;
  for (auto scale = scales.begin(); const Round& round : plan().evaluation) {
    const auto count = std::ssize(round.rows);
    auto next = perform(engine_, round, {Occasion::Kind::evaluation},
                        {examples, first_row, round.rows, {scale, scale + count}, setup_.seed});
    if (previous.valid()) loss += previous.get().loss;
    previous = std::move(next);
    first_row = std::reduce(round.rows.begin(), round.rows.end(), first_row);
    scale += count;
  }
  return loss + previous.get().loss;
}

void Trainer::read(const StateKey& key, const memory::ByteSink& sink) {
  // Copies agree, but for a statistic that several nodes store, where the last store counts.
  const auto last_first = plan().state | std::views::reverse;
  const auto found = std::ranges::find(last_first, key, &StateTensor::key);
  ensure(found != last_first.end(), "the state that is asked for is on a device");
  engine_.download(*found, sink);
}

}  // namespace troupe::pipeline
