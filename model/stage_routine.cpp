#include "model/stage_routine.h"

#include <atomic>
#include <future>

#include "base/elements.h"
#include "base/errors.h"
#include "base/text.h"

namespace troupe::modeling {
namespace {

TensorType gradient_type(const TensorType& type) {
  return is_floating(type.element) ? type : TensorType{type.element, {0}};
}

/// Runs the user's code, and waits if it chooses to finish later.
void run_to_completion(StageCall& call, const std::function<void()>& code) {
  std::future<void> finished;
  call.finish_later = [&]() -> StageCall::Done {
    if (finished.valid()) fail("it asked twice to finish later");
    const auto promise = std::make_shared<std::promise<void>>();
    finished = promise->get_future();
    return [promise, called = std::make_shared<std::atomic_flag>()](const std::exception_ptr& error) {
      if (called->test_and_set()) fail("a stage said twice that one run had finished");
      error ? promise->set_exception(error) : promise->set_value();
    };
  };
  try {
    code();
  } catch (...) {
    if (finished.valid()) finished.wait();  // Whoever was to finish may still be writing.
    throw;
  }
  try {
    if (finished.valid()) finished.get();
  } catch (const std::future_error&) {
    fail("it was to finish later, but dropped the function that says so");
  }
}

class StageRoutine final : public kernels::Routine {
 public:
  StageRoutine(StageUse use, bool is_backward) : use_(std::move(use)), is_backward_(is_backward) {
    owner = use_.stage.get();
    workspace = use_.signature.workspace;
    operations = use_.signature.operations * (is_backward ? 2 : 1);
    keeps_rows_apart = use_.traits.independent_rows && !use_.traits.counts_rows;
    repeatable = use_.traits.recomputable;
    capturable = use_.traits.capturable;
    results = is_backward ? backward_results() : use_.signature.outputs;
  }

  std::shared_ptr<void> settle(const kernels::LaunchTarget& target) const override {
    reporting("failed to set up", target, [&] { use_.stage->set_up(target.device); });
    return {use_.stage.get(), [stage = use_.stage](void* /*same*/) { stage->tear_down(); }};
  }

  std::shared_ptr<const Routine> backward() const override {
    if (dynamic_cast<DifferentiableStage*>(use_.stage.get()) == nullptr) {
      refuse(
          "the gradient must pass through stage {}, which has no backward; derive it from "
          "DifferentiableStage, or freeze the weights in it and before it",
          quote(use_.name));
    }
    return std::make_shared<StageRoutine>(use_, true);
  }

  void launch(const kernels::LaunchTarget& target, const kernels::Arguments& arguments) const override {
    auto address = arguments.inputs.begin();
    std::size_t result = 0;
    const auto next_input = [&](const TensorType& type) {
      return Tensor::borrow(type, *address++, target.device, target.stream);
    };
    const auto next_result = [&] {
      const std::size_t index = result++;
      return Tensor::borrow(results[index], arguments.output + offset_of(index), target.device,
                            target.stream);
    };

    StageCall call{.device = target.device,
                   .stream = target.stream,
                   .workspace = {arguments.workspace, workspace.count()}};
    for (const TensorType& type : use_.inputs) call.inputs.push_back(next_input(type));
    for (const auto& [name, start] : use_.traits.parameters) call.parameters[name] = next_input(start.type());
    call.state = {*address++, use_.traits.state.count()};
    for (const TensorType& type : use_.signature.outputs)
      call.outputs.push_back(is_backward_ ? next_input(type) : next_result());
    if (!is_backward_) {
      reporting("failed", target, [&] { run_to_completion(call, [&] { use_.stage->run(call); }); });
      return;
    }
    Gradients gradients;
    for (const TensorType& type : use_.signature.outputs)
      gradients.outputs.push_back(next_input(gradient_type(type)));
    std::generate_n(std::back_inserter(gradients.inputs), call.inputs.size(), next_result);
    for (const auto& [name, weight] : call.parameters) gradients.parameters[name] = next_result();
    auto& stage = static_cast<DifferentiableStage&>(*use_.stage);
    reporting("failed in its backward", target,
              [&] { run_to_completion(call, [&] { stage.backward(call, gradients); }); });
  }

 private:
  std::vector<TensorType> backward_results() const {
    std::vector<TensorType> types;
    std::ranges::transform(use_.inputs, std::back_inserter(types), gradient_type);
    for (const auto& [name, start] : use_.traits.parameters) types.push_back(gradient_type(start.type()));
    types.push_back({ElementType::uint8, {0}});  // For the state.
    return types;
  }

  void reporting(std::string_view failure, const kernels::LaunchTarget& target,
                 const std::function<void()>& action) const {
    try {
      action();
    } catch (...) {
      throw StageError{fmt::format("stage {} {} on {}: {}", quote(use_.name), failure,
                                   to_string(target.device), message_of(std::current_exception()))};
    }
  }

  StageUse use_;
  bool is_backward_;
};

}  // namespace

std::shared_ptr<const kernels::Routine> make_routine(StageUse use) {
  return std::make_shared<StageRoutine>(std::move(use), false);
}

}  // namespace troupe::modeling
