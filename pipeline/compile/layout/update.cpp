#include "pipeline/compile/layout/update.h"

#include <ranges>
#include <utility>

#include "base/elements.h"

namespace troupe::pipeline {
namespace {

using kernels::BinaryFunction;
using kernels::Operand;

/// Large tensors are handled in parts, so that the update needs little memory besides the state.
constexpr std::int64_t part_elements_max = std::int64_t{1} << 20;

/// Elements in a row.
struct Run {
  Location location;
  ElementType element = ElementType::float32;
  std::int64_t count = 1;
  std::int64_t stride = 1;

  TensorType type() const { return {element, {count}}; }

  std::vector<Run> parts() const {
    std::vector<Run> result;
    for (std::int64_t first = 0; first < count; first += part_elements_max) {
      result.push_back(
          {location + first * byte_width(element), element, std::min(part_elements_max, count - first)});
    }
    return result;
  }
};

struct Trained {
  std::vector<StateTensor> gradients;  ///< By model node.
  std::vector<StateTensor> copies;     ///< Of the weight.

  const StateTensor& total() const { return gradients.front(); }
  int owner() const { return total().stage; }
};

class UpdateCompiler {
 public:
  UpdateCompiler(const Program& passes, const Optimizer& optimizer, const Plan& plan)
      : optimizer_(optimizer), plan_(plan), builder_(plan.stage_count()) {
    std::map<graph::ParameterIndex, Trained> by_parameter;
    for (const StateTensor& tensor : passes.state) {
      Trained& trained = by_parameter[tensor.key.parameter];
      (tensor.key.kind == StateKey::Kind::gradient ? trained.gradients : trained.copies).push_back(tensor);
    }
    for (auto& [parameter, trained] : by_parameter) {
      std::ranges::sort(trained.gradients, {}, &StateTensor::key);
      if (!trained.gradients.empty()) weights_.push_back(std::move(trained));
    }
    // In this order each stage's weights are neighbours, wherever the cuts fall.
    std::ranges::stable_sort(weights_, {}, [](const Trained& trained) { return trained.total().key.number; });
    for (const Trained& trained : weights_) owned_[trained.owner()].push_back(&trained);
  }

  SharedProgram compile() && {
    for (const auto& [stage, weights] : owned_) {
      settings_[stage] = builder_.add_block({stage, caller, memory::Use::links, settings_bytes()});
    }
    for (const Trained& trained : weights_) sum_uses(trained);
    if (optimizer_.clip_norm || optimizer_.scales_loss) share_gradient_factor();
    for (const auto& [stage, weights] : owned_) step(stage, weights);
    return std::move(builder_).finish();
  }

 private:
  Bytes settings_bytes() const {
    return Bytes{sizeof(kernels::Update::Step) + optimizer_.group_count * sizeof(kernels::Update::Group)};
  }

  Run run_of(const StateTensor& tensor) {
    return {builder_.state(tensor), tensor.type.element, element_count(tensor.type.shape)};
  }

  Run literal(int task, double number) {
    return {builder_.add_literal(task, Tensor::of<double>({}, {number})), ElementType::float64};
  }

  Run temporary(int task, ElementType element, std::int64_t count) {
    return {builder_.extend(builder_.task(task).scratch, TensorType{element, {count}}.bytes()), element,
            count};
  }

  void launch(int task, const kernels::Primitive& primitive, const std::vector<Run>& inputs,
              const Run& output) {
    kernels::Call call{primitive, {}, output.type()};
    std::vector<Location> locations;
    for (const Run& input : inputs) {
      call.inputs.push_back(Operand{input.element, {input.count}, {input.stride}});
      locations.push_back(input.location);
    }
    Instruction instruction{std::move(call), std::move(locations), output.location};
    const int stage = builder_.task(task).stage;
    instruction.origin = plan_.stages[stage].first_node;
    const Bytes needed = kernels::workspace_bytes(plan_.device_of(stage), instruction.call);
    auto& [location, size] = workspaces_[task];
    if (needed > size) location = builder_.extend(builder_.task(task).scratch, size = needed);
    instruction.workspace = location;
    builder_.add_instruction(task, std::move(instruction));
  }

  void sum_uses(const Trained& trained) {
    constexpr kernels::Binary add{BinaryFunction::add};
    const Run total = run_of(trained.total());
    for (const StateTensor& use : trained.gradients | std::views::drop(1)) {
      Run gradient = run_of(use);
      if (use.stage == trained.owner()) {
        launch(builder_.add_task(use.stage, {}), add, {total, gradient}, total);
      } else {
        const std::vector<Run> totals = total.parts();
        for (auto sum = totals.begin(); Run part : gradient.parts()) {
          const Bytes size = part.type().bytes();
          const Location received =
              builder_.add_block({trained.owner(), use.stage, memory::Use::links, size});
          builder_.send(builder_.add_task(use.stage, {}), trained.owner(),
                        {std::exchange(part.location, received), received, size});
          launch(builder_.add_task(trained.owner(), {}), add, {*sum, part}, *sum);
          ++sum;
        }
      }
      const int clear = builder_.add_task(use.stage, {});
      Run zeros = literal(clear, 0);
      zeros.count = gradient.count;
      zeros.stride = 0;
      launch(clear, kernels::Cast{}, {zeros}, gradient);
    }
  }

  /// Each owner sends its sums of squares to the first, which sends the factor back into their settings.
  void share_gradient_factor() {
    const int root = owned_.begin()->first;
    const Location gathered = builder_.add_block({root, root, memory::Use::links});
    constexpr std::int64_t stride = memory::alignment / sizeof(double);
    Run squares{gathered, ElementType::float64, 0, stride};
    for (const auto& [stage, weights] : owned_) {
      const int task = builder_.add_task(stage, {});
      const Location sums = builder_.add_block({stage, stage, memory::Use::links});
      const std::int64_t count = sum_squares(task, weights, sums.index);
      const Bytes size = Bytes{memory::alignment} * count;
      builder_.send(task, root, {sums, builder_.extend(gathered.index, size), size});
      squares.count += count;
    }

    const int task = builder_.add_task(root, {});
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
    const Run limit = literal(task, optimizer_.clip_norm.value_or(infinite));
    const Run epsilon = literal(task, 1e-6);
    const Run one = literal(task, 1);
    const Run skip = literal(task, -1);
    const Run infinity = literal(task, infinite);
    const auto then = [&](const kernels::Primitive& primitive, const std::vector<Run>& inputs,
                          ElementType element = ElementType::float64) {
      const Run result = temporary(task, element, 1);
      launch(task, primitive, inputs, result);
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
      return launch(task, kernels::Binary{minimum}, {ratio_for(norm), one}, factor);

    constexpr Bytes size{sizeof(double)};
    const Run inverse{builder_.add_block({builder_.task(task).stage, caller, memory::Use::links, size}),
                      ElementType::float64};
    builder_.feed(task, {{}, inverse.location, size, std::string{inverse_loss_scale_input}});
    const Run clipping = apply(minimum, ratio_for(apply(multiply, norm, inverse)), one);
    launch(task, kernels::Select{}, {apply(less, norm, infinity), apply(multiply, clipping, inverse), skip},
           factor);
  }

  /// Puts a float64 for each part of each gradient in `block`, an alignment apart. Returns how many.
  std::int64_t sum_squares(int task, const std::vector<const Trained*>& weights, int block) {
    Bytes largest;
    for (const Trained* trained : weights) {
      largest = std::max(largest, run_of(trained->total()).parts().front().type().bytes());
    }
    const Location squared = builder_.extend(builder_.task(task).scratch, largest);
    const Location summed = temporary(task, ElementType::float64, 1).location;
    std::int64_t count = 0;
    for (const Trained* trained : weights) {
      for (const Run& part : run_of(trained->total()).parts()) {
        const Run squares{squared, part.element, part.count};
        const Run sum{summed, part.element};
        launch(task, kernels::Binary{BinaryFunction::multiply}, {part, part}, squares);
        launch(task, kernels::Reduce{.axes = {0}}, {squares}, sum);
        launch(task, kernels::Cast{}, {sum},
               {builder_.extend(block, Bytes{memory::alignment}), ElementType::float64});
        ++count;
      }
    }
    return count;
  }

  void step(int stage, const std::vector<const Trained*>& weights) {
    const int task = builder_.add_task(stage, {});
    const Run settings{settings_.at(stage), ElementType::float64,
                       static_cast<std::int64_t>(settings_bytes().count() / sizeof(double))};
    builder_.feed(task, {{}, settings.location, settings.type().bytes(), std::string{update_settings_input}});
    for (const Trained* trained : weights) {
      const TensorType& type = trained->total().type;
      const graph::ParameterIndex parameter = trained->total().key.parameter;
      std::vector<Run> inputs{run_of(trained->total()), settings};
      for (int moment = 0; moment < optimizer_.moment_count(); ++moment) {
        inputs.push_back(run_of({stage, {StateKey::Kind::moment, parameter, moment}, type}));
      }
      const Run weight = run_of({stage, {StateKey::Kind::weight, parameter}, type});
      const int group = optimizer_.groups.empty() ? 0 : optimizer_.groups[parameter];
      launch(task, kernels::Update{optimizer_.rule, group}, inputs, weight);
      refresh_copies(task, *trained, weight);
    }
  }

  /// The owner rounds the weight once, into its own 16-bit copy if it has one.
  void refresh_copies(int task, const Trained& trained, const Run& weight) {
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
        launch(task, kernels::Cast{}, {weight}, {source->second, copy.type.element, weight.count});
      }
      if (copy.stage != stage) builder_.send(task, copy.stage, {source->second, builder_.state(copy), size});
    }
  }

  const Optimizer& optimizer_;
  const Plan& plan_;
  ProgramBuilder builder_;
  std::vector<Trained> weights_;
  std::map<int, std::vector<const Trained*>> owned_;      ///< By stage.
  std::map<int, Location> settings_;                      ///< By stage.
  std::map<int, std::pair<Location, Bytes>> workspaces_;  ///< By task: the largest so far.
};

}  // namespace

Tensor update_settings(const kernels::Update::Step& step, std::span<const kernels::Update::Group> groups) {
  std::vector numbers{step.number, step.gradient_factor};
  for (const auto& [learning_rate, weight_decay, beta1, beta2, epsilon] : groups)
    numbers.insert(numbers.end(), {learning_rate, weight_decay, beta1, beta2, epsilon});
  return Tensor::of({std::ssize(numbers)}, numbers);
}

SharedProgram compile_update(const Program& passes, const Optimizer& optimizer, const Plan& plan) {
  return UpdateCompiler{passes, optimizer, plan}.compile();
}

}  // namespace troupe::pipeline
