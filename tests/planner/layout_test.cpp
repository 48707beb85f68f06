// Checks layouts without trusting the planner's own account of them.

#include <gtest/gtest.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "pipeline/plan/tensor_map.h"
#include "pipeline/train/step_runner.h"
#include "planner/jobs.h"
#include "planner/workspaces.h"

namespace {
std::atomic<std::size_t> tensor_bytes_allocated = 0;
}

/// Host devices and tensors get all of their memory here.
extern "C" int posix_memalign(void** memory, std::size_t alignment, std::size_t size) noexcept {  // NOLINT
  tensor_bytes_allocated += size;
  *memory = std::aligned_alloc(alignment, (size + alignment - 1) / alignment * alignment);
  return *memory != nullptr ? 0 : ENOMEM;
}

namespace troupe::pipeline {
namespace {

const std::vector<kernels::Update::Group> groups{{0.01, 0, 0.9, 0.999, 1e-8}};

/// A NaN as a float, and -1 as an index.
constexpr std::byte poison{0xff};

/// Poisoned memory, with more of it on either side.
class Guarded {
 public:
  explicit Guarded(Bytes size)
      : size_(size.count()),
        whole_(TensorType{ElementType::uint8, {static_cast<std::int64_t>(size_ + 2 * guard)}}) {
    std::ranges::fill(whole_.bytes(), poison);
  }

  std::span<std::byte> bytes() const { return whole_.bytes().subspan(guard, size_); }

  /// Whether all but these ranges, by offset and size, is still poison. Ranges that overlap or stick out
  /// fail.
  bool is_poison_but_for(const std::multimap<std::size_t, std::size_t>& ranges) const {
    const auto is_poison = [&](std::size_t begin, std::size_t end) {
      return begin <= end && std::ranges::all_of(whole_.bytes().subspan(begin, end - begin),
                                                 [](std::byte byte) { return byte == poison; });
    };
    std::size_t begin = 0;
    for (const auto& [offset, size] : ranges) {
      if (offset + size > size_ || !is_poison(std::exchange(begin, guard + offset + size), guard + offset))
        return false;
    }
    return is_poison(begin, size_ + 2 * guard);
  }

 private:
  static constexpr std::size_t guard = memory::alignment;

  std::size_t size_;
  Tensor whole_;
};

/// Runs a step on one thread. Each tensor is poisoned as soon as the tensor map calls it dead, and after each
/// kernel every byte outside the live tensors must still be poison.
class PoisoningRunner {
 public:
  PoisoningRunner(const TestJob& job, const TrainingPlan& plan, std::vector<TensorMap> maps)
      : job_(job), plan_(plan), maps_(std::move(maps)), steps_(maps_.size()) {
    for (const memory::Footprint& arena : plan.arenas) arenas_.emplace_back(arena.total());
    for (const StateTensor& tensor : plan.state) {
      const std::span bytes = state_.try_emplace(tensor, tensor.type.bytes()).first->second.bytes();
      std::ranges::fill(bytes, std::byte{});
      if (tensor.key.kind == StateKey::Kind::weight)
        job.model->parameters[tensor.key.parameter].read(0, bytes);
    }
  }

  /// Whether every guard held.
  bool run() {
    for (const auto& [index, item] : plan_.step.global_order->entries) {
      const Part& part = plan_.step.global_order->parts[index];
      if (item.kind == Item::Kind::transfer) {
        carry(part, part.program->transfers[item.index]);
      } else if (!launch(part, part.program->tasks[item.index])) {
        return false;
      }
    }
    return std::ranges::all_of(state_, [](const auto& entry) {
      return entry.second.is_poison_but_for({{0, entry.second.bytes().size()}});
    });
  }

  /// Whether all state is, bit for bit, what the trainer has.
  bool agrees_with(StepRunner& trainer) const {
    bool same = true;
    for (const auto& [tensor, memory] : state_) {
      trainer.read(tensor.key,
                   [&, own = memory.bytes()](std::size_t offset, std::span<const std::byte> part) {
                     same &= std::ranges::equal(part, own.subspan(offset, part.size()));
                   });
    }
    return same;
  }

 private:
  std::byte* address(const Part& part, const Location& location) const {
    if (location.space == Location::Space::state)
      return state_.at(part.program->state[location.index]).bytes().data() + location.offset;
    if (location.space == Location::Space::none) return nullptr;
    const Guarded& arena = arenas_[plan_.fit.plan.rank_of(part.program->blocks[location.index].stage)];
    return arena.bytes().data() + part.offset_in_arena(location);
  }

  Tensor input(std::int64_t micro_batch, const std::string& name) const {
    if (name == update_settings_input) return update_settings({}, groups);
    const std::vector<std::int64_t>& rows = plan_.step.rows;
    const std::int64_t first = std::accumulate(rows.begin(), rows.begin() + micro_batch, std::int64_t{0});
    if (name == graph::random_key_input) return random_key(0, 0, first);
    if (name != graph::loss_scale_input)
      return io::load_rows(job_.examples.tensors.at(name), first, rows[micro_batch]);
    return plan_.step_loss->scales(job_.examples, rows).at(rows[micro_batch]).at(name);
  }

  void carry(const Part& part, const Transfer& transfer) const {
    for (const Transfer::Piece& piece : transfer.pieces) {
      if (transfer.to == caller) continue;
      const Tensor fed = transfer.from == caller ? input(part.micro_batch, piece.name) : Tensor{};
      std::memcpy(address(part, piece.destination),
                  transfer.from == caller ? fed.bytes().data() : address(part, piece.source),
                  piece.size.count());
    }
  }

  /// Poisons what died with the step before, and gives what is live in this one.
  std::multimap<std::size_t, std::size_t> begin_step(int rank) {
    const std::int64_t step = steps_[rank]++;
    std::multimap<std::size_t, std::size_t> live;
    for (const TensorMap::Entry& entry : maps_[rank].entries) {
      if (entry.last_step == step - 1)
        std::ranges::fill(arenas_[rank].bytes().subspan(entry.offset.count(), entry.size.count()), poison);
      if (entry.first_step <= step && step <= entry.last_step)
        live.emplace(entry.offset.count(), entry.size.count());
    }
    return live;
  }

  bool launch(const Part& part, const Task& task) {
    const int rank = plan_.fit.plan.rank_of(task.stage);
    std::multimap<std::size_t, std::size_t> live = begin_step(rank);
    std::ranges::copy(task.literals, address(part, {Location::Space::block, task.scratch}));
    for (const Instruction& instruction : task.instructions) {
      if (&instruction != task.instructions.data()) live = begin_step(rank);
      std::vector<std::byte*> inputs;
      inputs.reserve(instruction.inputs.size());
      for (const Location& location : instruction.inputs) inputs.push_back(address(part, location));
      kernels::Fault fault;
      library_->prepare(instruction.call)
          ->launch({inputs, address(part, instruction.output), address(part, instruction.workspace), &fault});
      if (fault.raised != 0 || !arenas_[rank].is_poison_but_for(live)) return false;
    }
    return true;
  }

  const TestJob& job_;
  const TrainingPlan& plan_;
  std::vector<TensorMap> maps_;
  std::vector<std::int64_t> steps_;
  std::vector<Guarded> arenas_;
  std::map<StateTensor, Guarded> state_;
  std::unique_ptr<memory::Backend> backend_ = memory::open_backend({.threads = 1});
  std::unique_ptr<memory::Stream> stream_ = backend_->make_stream("test");
  std::unique_ptr<kernels::Library> library_ = kernels::open_library(*backend_, *stream_);
};

StepRunner::Setup setup_of(const TestJob& job, TrainingPlan plan) {
  const TrainingProblem problem{job.examples, std::nullopt, {}, job.objective};
  return {{job.model}, problem, std::move(plan), initial_state(job.model)};
}

bool survives_poison(
    const TestJob& job, const TrainingChoices& choices,
    const std::function<void(TensorMap&)>& falsify = [](TensorMap& /*map*/) {}) {
  const TrainingPlan plan = job.plan(choices);
  std::vector<TensorMap> maps = map_tensors(*plan.step.global_order, plan.fit.plan);
  falsify(maps.back());
  PoisoningRunner runner{job, plan, std::move(maps)};

  TrainingChoices plain = job.choices({1_GiB}, "1f1b", static_cast<int>(plan.step.rows.size()));
  plain.optimizer = choices.optimizer;
  StepRunner reference{setup_of(job, job.plan(plain))};
  reference.step(job.examples, 0, {groups}).get();
  return runner.run() && runner.agrees_with(reference);
}

TEST(Layout, SurvivesGuardBytesAndPoison) {
  const std::array kinds{"", "gpipe", "1f1b", "zb-h1", "zb-v", "interleaved", "auto"};
  for (std::uint64_t seed = 0; seed < 21; ++seed) {
    const TestJob job = TestJob::random(seed, 6);
    TrainingChoices choices = job.choices(std::vector(1 + seed % 3, 1_GiB), kinds[seed % kinds.size()], 4);
    choices.recomputation = all_recomputations[seed / kinds.size()];
    if (seed % 4 == 0) choices.optimizer.clip_norm = 0.1;
    EXPECT_TRUE(survives_poison(job, choices)) << "seed " << seed;
  }
  const TestJob gpt = TestJob::gpt({.dropout = 0.1F}, 4);
  TrainingChoices choices = gpt.choices({1_GiB, 1_GiB}, "zb-h1", 2);
  for (const Recomputation recomputation : all_recomputations) {
    choices.recomputation = recomputation;
    EXPECT_TRUE(survives_poison(gpt, choices)) << to_string(recomputation);
  }
}

TEST(Layout, PoisonFindsASizeOrALifetimeThatIsTooShort) {
  const TestJob job = TestJob::random(1, 6);
  const TrainingChoices choices = job.choices({1_GiB, 1_GiB}, "1f1b", 2);
  const auto longest_lived = [](TensorMap& map) -> TensorMap::Entry& {
    return *std::ranges::max_element(map.entries, {}, [](const TensorMap::Entry& entry) {
      return entry.role == TensorMap::Entry::Role::result && entry.use == memory::Use::activations
                 ? entry.last_step - entry.first_step
                 : 0;
    });
  };
  EXPECT_FALSE(survives_poison(job, choices, [&](TensorMap& map) { longest_lived(map).size -= Bytes{1}; }));
  EXPECT_FALSE(survives_poison(job, choices, [&](TensorMap& map) { --longest_lived(map).last_step; }));
}

TEST(Layout, DevicesAllocateWhatIsPlannedAndThenNothing) {
  const TestJob job = TestJob::gpt({.width = 64, .vocabulary = 256}, 8);
  const TrainingPlan plan = job.plan(job.choices({1_GiB, 1_GiB}, "zb-h1", 4));
  const std::size_t planned = (plan.fit.memory[0].total() + plan.fit.memory[1].total()).count();
  tensor_bytes_allocated = 0;
  StepRunner trainer{setup_of(job, plan)};
  // The rest is the host's copy of the constants, and the slots for faults.
  EXPECT_GE(tensor_bytes_allocated, planned);
  EXPECT_LE(tensor_bytes_allocated, planned + planned / 100);

  tensor_bytes_allocated = 0;
  trainer.step(job.examples, 0, {groups}).get();
  trainer.drain();
  // The caller copies tokens and labels, which in all are less than one value of one micro-batch.
  EXPECT_LT(tensor_bytes_allocated, sizeof(float) * 2 * 16 * 64);
}

/// Over the devices, the largest ratio of what is planned to the most that is live.
double worst_excess(const Fit& fit, const GlobalOrder& global_order) {
  double worst = 0;
  for (std::size_t rank = 0; const TensorMap& map : map_tensors(global_order, fit.plan)) {
    const Bytes planned = fit.memory[rank].total();
    const Bytes live = planned - global_order.arenas[rank++].total() + std::ranges::max(map.live_bytes());
    EXPECT_LE(live, planned);
    worst = std::max(worst, static_cast<double>(planned.count()) / static_cast<double>(live.count()));
  }
  return worst;
}

void expect_within_a_tenth(const TestJob& job) {
  for (const std::size_t devices : {1, 2}) {
    for (const char* kind : {"gpipe", "1f1b", "zb-h1", "zb-v"}) {
      for (const Recomputation recomputation : all_recomputations) {
        TrainingChoices choices = job.choices(std::vector(devices, 1_GiB), kind, 4);
        choices.recomputation = recomputation;
        const TrainingPlan plan = job.plan(choices);
        EXPECT_LE(worst_excess(plan.fit, *plan.step.global_order), 1.1)
            << job.model->nodes.front().name << ", " << kind << " on " << devices << ", recomputing "
            << to_string(recomputation);
      }
    }
    for (const int micro_batches : {1, 2, 8}) {
      const ServingPlanner planner{
          job.model,
          {.devices = host_devices(std::vector(devices, 1_GiB)), .micro_batches = micro_batches},
          suit_to_model(*job.model, job.examples.tensors),
          {.serves_once = true}};
      const Fit fit = planner.fit();
      EXPECT_LE(
          worst_excess(fit, global_order_of(planner.latest_executable(), *planner.deployment(), fit.plan)),
          1.1)
          << job.model->nodes.front().name << ", inference in " << micro_batches << " on " << devices;
    }
  }
}

TestJob small_gpt_job() {
  return TestJob::gpt({.layers = 4, .width = 32, .vocabulary = 128, .positions = 32}, 16);
}

TestJob small_cnn_job() {
  return TestJob::of(test::tiny_cnn(), {{"image", test::random_floats({64, 3, 8, 8}, 1)},
                                        {"labels", test::random_integers({64}, 2, 5)}});
}

TestJob small_mlp_job() {
  return TestJob::of(
      test::tiny_mlp({64, 128, 128, 128, 128, 10}),
      {{"x", test::random_floats({512, 64}, 1)}, {"labels", test::random_integers({512}, 2, 10)}});
}

TEST(Layout, PlansWithinATenthOfTheMostThatIsLive) {
  for (const auto job : {small_gpt_job, small_cnn_job, small_mlp_job}) expect_within_a_tenth(job());
}

TEST(Layout, PlansWithinATenthWhateverTheWorkspaces) {
  for (const auto& [make_job, seed_count] :
       {std::pair{&small_cnn_job, 32U}, {&small_mlp_job, 8U}, {&small_gpt_job, 2U}}) {
    const TestJob job = make_job();
    for (std::uint64_t seed = 0; seed < seed_count; ++seed) {
      SCOPED_TRACE(seed);
      const OtherWorkspaces workspaces{seed};
      expect_within_a_tenth(job);
    }
  }
}

}  // namespace
}  // namespace troupe::pipeline
