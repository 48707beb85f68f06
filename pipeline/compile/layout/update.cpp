#include "pipeline/compile/layout/update.h"

#include <ranges>
#include <utility>

#include "base/elements.h"
#include "base/lists.h"
#include "pipeline/compile/layout/collective.h"
#include "pipeline/compile/layout/shards.h"

namespace troupe::pipeline {
namespace {

using kernels::BinaryFunction;

/// A weight in one replica.
struct Trained {
  std::vector<StateTensor> gradients;            ///< By model node.
  std::vector<StateTensor> copies;               ///< Of the weight.
  int bucket = std::numeric_limits<int>::max();  ///< The last that adds to one of its gradients.

  const StateTensor& total() const { return gradients.front(); }
  int owner() const { return total().stage; }
  bool spans_stages() const { return gradients.back().stage != owner(); }
};

/// In the order in which each stage's weights are neighbours, wherever the cuts fall.
std::vector<Trained> trained_in(const Program& passes) {
  std::map<graph::ParameterIndex, Trained> by_parameter;
  for (const StateTensor& tensor : passes.state) {
    Trained& trained = by_parameter[tensor.key.parameter];
    (tensor.key.kind == StateKey::Kind::gradient ? trained.gradients : trained.copies).push_back(tensor);
  }
  for (const Task& task : passes.tasks) {
    for (const auto& [location, size] : passes.state_touched_by(task)) {
      const StateKey& key = passes.state[location.index].key;
      int& bucket = by_parameter[key.parameter].bucket;
      if (key.kind == StateKey::Kind::gradient) bucket = std::min(bucket, task.bucket);
    }
  }
  std::vector<Trained> weights;
  for (auto& [parameter, trained] : by_parameter) {
    std::ranges::sort(trained.gradients, {}, &StateTensor::key);
    if (!trained.gradients.empty()) weights.push_back(std::move(trained));
  }
  std::ranges::stable_sort(weights, {}, [](const Trained& trained) { return trained.total().key.number; });
  return weights;
}

/// The weights that the passes themselves write, each with the copy whose store counts.
std::map<StateKey, StateTensor> statistics_in(const Program& passes) {
  std::map<StateKey, StateTensor> statistics;
  for (const Instruction& instruction :
       passes.tasks | std::views::transform(&Task::instructions) | std::views::join) {
    if (instruction.output.space != Location::Space::state) continue;
    const StateTensor& tensor = passes.state[instruction.output.index];
    if (tensor.key.kind == StateKey::Kind::weight) statistics[tensor.key] = tensor;
  }
  return statistics;
}

class UpdateCompiler {
 public:
  UpdateCompiler(std::span<const SharedProgram> passes, const Optimizer& optimizer, const Plan& plan)
      : passes_(passes),
        optimizer_(optimizer),
        builder_(plan),
        replicas_(transformed(passes, [](const SharedProgram& own) { return trained_in(*own); })) {
    ShardDealer dealer{std::max(plan.replica_count(), optimizer.sharers)};
    for (std::size_t weight = 0; const Trained& trained : replicas_.front()) {
      std::vector<Shard>& shards =
          shards_.emplace_back(dealer.deal(element_count(trained.total().type.shape)));
      std::erase_if(shards, [&](const Shard& shard) { return shard.replica >= plan.replica_count(); });
      for (const Shard& shard : shards)
        owned_[replicas_[shard.replica][weight].owner()].push_back({weight, shard});
      ++weight;
    }
  }

  SharedProgram compile() && {
    for (const auto& [stage, shards] : owned_) {
      settings_[stage] = builder_.add_block({stage, caller, memory::Use::links, settings_bytes()});
    }
    sum_gradients();
    if (optimizer_.clip_norm || optimizer_.scales_loss) share_gradient_factor();
    for (const auto& [stage, shards] : owned_) step(stage, shards);
    if (is_replicated()) share_weights();
    // Alone, a replica still holds in full the weights of which it owns no shard.
    for (const Trained& trained : replicas_.front()) weight_of(trained);
    return std::move(builder_).finish();
  }

 private:
  struct Owned {
    std::size_t weight = 0;  ///< Its place in each replica's list.
    Shard shard;
  };

  bool is_replicated() const { return replicas_.size() > 1; }

  Bytes settings_bytes() const {
    return Bytes{sizeof(kernels::Update::Step) + optimizer_.group_count * sizeof(kernels::Update::Group)};
  }

  const Trained& trained_of(const Owned& owned) const { return replicas_[owned.shard.replica][owned.weight]; }

  Run gradient_of(const Trained& trained, const Shard& shard) {
    return builder_.run_of(trained.total()).slice(shard.first, shard.count);
  }

  Run weight_of(const Trained& trained) {
    return builder_.run_of(
        {trained.owner(), {.parameter = trained.total().key.parameter}, trained.total().type});
  }

  void sum_uses(const Trained& trained) {
    constexpr kernels::Binary add{BinaryFunction::add};
    const Run total = builder_.run_of(trained.total());
    for (const StateTensor& use : trained.gradients | std::views::drop(1)) {
      const Run gradient = builder_.run_of(use);
      if (use.stage == trained.owner()) {
        builder_.launch(builder_.add_task(use.stage), add, {total, gradient}, total);
      } else {
        const std::vector<Run> totals = total.parts();
        for (auto sum = totals.begin(); Run part : gradient.parts()) {
          const Bytes size = part.type().bytes();
          const Location received =
              builder_.add_block({trained.owner(), use.stage, memory::Use::links, size});
          builder_.send(builder_.add_task(use.stage), trained.owner(),
                        {std::exchange(part.location, received), received, size});
          builder_.launch(builder_.add_task(trained.owner()), add, {*sum, part}, *sum);
          ++sum;
        }
      }
      builder_.clear(use.stage, {&gradient, 1});
    }
  }

  /// Gives each shard of a weight, with the weight in the replica that owns it and in one that does not.
  void for_each_other(
      std::size_t weight,
      const std::function<void(const Shard&, const Trained& own, const Trained& other)>& visit) const {
    for (const Shard& shard : shards_[weight]) {
      for (const std::vector<Trained>& replica : replicas_) {
        if (&replica != &replicas_[shard.replica])
          visit(shard, replicas_[shard.replica][weight], replica[weight]);
      }
    }
  }

  /// The weights whose gradients are summed together, in the order in which the passes complete them.
  std::map<std::pair<int, bool>, std::vector<std::size_t>, std::greater<>> weights_by_bucket() const {
    std::map<std::pair<int, bool>, std::vector<std::size_t>, std::greater<>> buckets;
    for (std::size_t weight = 0; weight < replicas_.front().size(); ++weight) {
      const auto copies = replicas_ | std::views::transform([&](auto& own) -> auto& { return own[weight]; });
      // These go last, or a late stage's whole exchange would queue behind a message to an early one.
      const bool spans_stages = std::ranges::any_of(copies, &Trained::spans_stages);
      const int bucket = std::ranges::min(copies | std::views::transform(&Trained::bucket));
      buckets[{spans_stages ? 0 : bucket, !spans_stages}].push_back(weight);
    }
    return buckets;
  }

  void sum_gradients() {
    Collective reduction{builder_, Collective::Kind::add};
    std::map<int, std::vector<Run>> sent;
    for (const auto& [turn, weights] : weights_by_bucket()) {
      builder_.await(turn.first);
      for (const std::size_t weight : weights) {
        for (const std::vector<Trained>& replica : replicas_) sum_uses(replica[weight]);
        for_each_other(weight, [&](const Shard& shard, const Trained& own, const Trained& other) {
          reduction.move(other.owner(), sent[other.owner()].emplace_back(gradient_of(other, shard)),
                         own.owner(), gradient_of(own, shard));
        });
      }
      reduction.exchange();
    }
    builder_.await(0);
    reduction.exchange();
    for (const auto& [stage, runs] : sent) builder_.clear(stage, runs);
  }

  /// Running statistics are the first replica's, as under PyTorch's DistributedDataParallel.
  void share_weights() {
    Collective gathering{builder_, Collective::Kind::copy};
    for (std::size_t weight = 0; weight < shards_.size(); ++weight) {
      for_each_other(weight, [&](const Shard& shard, const Trained& own, const Trained& other) {
        gathering.move(own.owner(), weight_of(own).slice(shard.first, shard.count), other.owner(),
                       weight_of(other).slice(shard.first, shard.count));
      });
    }
    const std::map<StateKey, StateTensor> statistics = statistics_in(*passes_.front());
    for (const SharedProgram& program : passes_.subspan(1)) {
      for (const StateTensor& copy : program->state) {
        if (const auto first = statistics.find(copy.key); first != statistics.end())
          gathering.move(first->second.stage, builder_.run_of(first->second), copy.stage,
                         builder_.run_of(copy));
      }
    }
    gathering.exchange();
    std::map<int, std::vector<const Trained*>> by_owner;
    for (const Trained& trained : replicas_ | std::views::join) by_owner[trained.owner()].push_back(&trained);
    for (const auto& [stage, weights] : by_owner) {
      const int task = builder_.add_task(stage);
      for (const Trained* trained : weights) refresh_copies(task, *trained);
    }
  }

  /// Each owner sends its sums of squares to the first, which sends the factor back into their settings.
  void share_gradient_factor() {
    const int root = owned_.begin()->first;
    const Location gathered = builder_.add_block({root, root, memory::Use::links});
    constexpr std::int64_t stride = memory::alignment / sizeof(double);
    Run squares{gathered, ElementType::float64, 0, stride};
    for (const auto& [stage, shards] : owned_) {
      const int task = builder_.add_task(stage);
      const Location sums = builder_.add_block({stage, stage, memory::Use::links});
      const std::int64_t count = sum_squares(task, shards, sums.index);
      const Bytes size = Bytes{memory::alignment} * count;
      builder_.send(task, root, {sums, builder_.extend(gathered.index, size), size});
      squares.count += count;
    }

    const int task = builder_.add_task(root);
    constexpr Bytes size{sizeof(double)};
    const Run factor{builder_.add_block({root, root, memory::Use::links, size}), ElementType::float64};
    find_gradient_factor(task, squares, factor);
    for (const auto& [stage, settings] : settings_)
      builder_.send(task, stage,
                    {factor.location, settings + offsetof(kernels::Update::Step, gradient_factor), size});
    if (optimizer_.scales_loss)
      builder_.send(task, caller, {factor.location, {}, size, std::string{gradient_factor_output}});
  }

  /// As torch.nn.utils.clip_grad_norm_ does after GradScaler.unscale_.
  void find_gradient_factor(int task, const Run& squares, const Run& factor) {
    using enum BinaryFunction;
    constexpr double infinite = std::numeric_limits<double>::infinity();
    const Run limit = builder_.literal(task, optimizer_.clip_norm.value_or(infinite));
    const Run epsilon = builder_.literal(task, 1e-6);
    const Run one = builder_.literal(task, 1);
    const Run skip = builder_.literal(task, -1);
    const Run infinity = builder_.literal(task, infinite);
    const auto then = [&](const kernels::Primitive& primitive, const std::vector<Run>& inputs,
                          ElementType element = ElementType::float64) {
      const Run result = builder_.temporary(task, element, 1);
      builder_.launch(task, primitive, inputs, result);
      return result;
    };
    const auto apply = [&](BinaryFunction function, const Run& left, const Run& right) {
      return then(kernels::Binary{function}, {left, right},
                  function == less ? ElementType::boolean : ElementType::float64);
    };
    const auto ratio_for = [&](const Run& norm) { return apply(divide, limit, apply(add, norm, epsilon)); };
    const Run norm =
        then(kernels::Unary{kernels::UnaryFunction::sqrt}, {then(kernels::Reduce{.axes = {0}}, {squares})});
    if (!optimizer_.scales_loss)
      return builder_.launch(task, kernels::Binary{minimum}, {ratio_for(norm), one}, factor);

    constexpr Bytes size{sizeof(double)};
    const Run inverse{builder_.add_block({builder_.task(task).stage, caller, memory::Use::links, size}),
                      ElementType::float64};
    builder_.feed(task, {{}, inverse.location, size, std::string{inverse_loss_scale_input}});
    const Run clipping = apply(minimum, ratio_for(apply(multiply, norm, inverse)), one);
    builder_.launch(task, kernels::Select{},
                    {apply(less, norm, infinity), apply(multiply, clipping, inverse), skip}, factor);
  }

  /// Puts a float64 for each part of each gradient in `block`, an alignment apart. Returns how many.
  std::int64_t sum_squares(int task, const std::vector<Owned>& shards, int block) {
    const Location summed = builder_.temporary(task, ElementType::float64, 1).location;
    std::int64_t count = 0;
    for (const Owned& owned : shards) {
      for (const Run& part : gradient_of(trained_of(owned), owned.shard).parts()) {
        const Run sum{summed, part.element};
        builder_.launch(task, kernels::Reduce{.axes = {0}, .squares = true}, {part}, sum);
        builder_.launch(task, kernels::Cast{}, {sum},
                        {builder_.extend(block, Bytes{memory::alignment}), ElementType::float64});
        ++count;
      }
    }
    return count;
  }

  void step(int stage, const std::vector<Owned>& shards) {
    const int task = builder_.add_task(stage);
    const Run settings{settings_.at(stage), ElementType::float64,
                       static_cast<std::int64_t>(settings_bytes().count() / sizeof(double))};
    builder_.feed(task, {{}, settings.location, settings.type().bytes(), std::string{update_settings_input}});
    for (const Owned& owned : shards) {
      const Trained& trained = trained_of(owned);
      const auto [replica, first, count] = owned.shard;
      const graph::ParameterIndex parameter = trained.total().key.parameter;
      std::vector<Run> inputs{gradient_of(trained, owned.shard), settings};
      for (int moment = 0; moment < optimizer_.moment_count(); ++moment)
        inputs.push_back(builder_.run_of(
            {stage, {StateKey::Kind::moment, parameter, moment, first}, inputs.front().type()}));
      const int group = optimizer_.groups.empty() ? 0 : optimizer_.groups[parameter];
      builder_.launch(task, kernels::Update{optimizer_.rule, group}, inputs,
                      weight_of(trained).slice(first, count));
      if (!is_replicated()) refresh_copies(task, trained);
    }
  }

  /// The owner rounds the weight once, into its own 16-bit copy if it has one.
  void refresh_copies(int task, const Trained& trained) {
    const Run weight = weight_of(trained);
    const int stage = trained.owner();
    std::map<ElementType, Location> sources{{weight.element, weight.location}};
    std::vector<StateTensor> copies = trained.copies;
    std::ranges::stable_partition(copies, [&](const StateTensor& copy) { return copy.stage == stage; });
    for (const StateTensor& copy : copies) {
      const Bytes size = copy.type.bytes();
      const auto [source, is_new] = sources.try_emplace(copy.type.element);
      if (is_new) {
        source->second = copy.stage == stage ? builder_.state(copy)
                                             : builder_.add_block({stage, stage, memory::Use::links, size});
        builder_.launch(task, kernels::Cast{}, {weight}, {source->second, copy.type.element, weight.count});
      }
      if (copy.stage != stage) builder_.send(task, copy.stage, {source->second, builder_.state(copy), size});
    }
  }

  std::span<const SharedProgram> passes_;
  const Optimizer& optimizer_;
  UpdateBuilder builder_;
  std::vector<std::vector<Trained>> replicas_;
  std::vector<std::vector<Shard>> shards_;   ///< By weight.
  std::map<int, std::vector<Owned>> owned_;  ///< By stage.
  std::map<int, Location> settings_;         ///< By stage.
};

}  // namespace

Tensor update_settings(const kernels::Update::Step& step, std::span<const kernels::Update::Group> groups) {
  std::vector numbers{step.number, step.gradient_factor};
  for (const auto& [learning_rate, weight_decay, beta1, beta2, epsilon] : groups)
    numbers.insert(numbers.end(), {learning_rate, weight_decay, beta1, beta2, epsilon});
  return Tensor::of({std::ssize(numbers)}, numbers);
}

SharedProgram compile_update(std::span<const SharedProgram> passes, const Optimizer& optimizer,
                             const Plan& plan) {
  return UpdateCompiler{passes, optimizer, plan}.compile();
}

}  // namespace troupe::pipeline
