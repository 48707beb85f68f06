#include <omp.h>
#include <oneapi/dnnl/dnnl.hpp>

#include <algorithm>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/immovable.h"
#include "kernels/host/runs.h"
#include "kernels/host/tuned.h"

namespace troupe::kernels::host {
namespace {

using Description = dnnl::memory::desc;
using Pass = Convolution::Pass;

const dnnl::engine& host_engine() {
  static const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  return engine;
}

/// oneDNN takes its thread count from the calling thread's OpenMP setting, which belongs to the host program.
class ThreadCountScope : Immovable {
 public:
  explicit ThreadCountScope(Threads threads) { omp_set_num_threads(threads.count()); }
  ~ThreadCountScope() { omp_set_num_threads(previous_); }

 private:
  int previous_ = omp_get_max_threads();
};

/// A convolution in oneDNN's terms.
struct Problem {
  Shape image;
  Shape weights;  ///< With a leading axis of groups, if there are several.
  Shape result;
  Shape strides;
  Shape gaps;
  Shape before;
  Shape after;

  Problem(const ConvolutionShapes& shapes, const Convolution& convolution)
      : image(shapes.image),
        weights(shapes.weights),
        result(shapes.result),
        strides(convolution.window.strides),
        before(convolution.window.padding_before) {
    for (std::size_t axis = 0; axis < strides.size(); ++axis) {
      const std::int64_t dilation = convolution.window.dilations[axis];
      const std::int64_t reach = (weights[axis + 2] - 1) * dilation + 1;
      const std::int64_t overhang =
          (result[axis + 2] - 1) * strides[axis] + reach - before[axis] - image[axis + 2];
      gaps.push_back(dilation - 1);
      after.push_back(std::max<std::int64_t>(overhang, 0));
      is_regular = is_regular && before[axis] >= 0 && overhang > -strides[axis];
    }
    if (convolution.groups == 1) return;
    weights[0] /= convolution.groups;
    weights.insert(weights.begin(), convolution.groups);
  }

  /// Whether the windows cover the image as padding that is not negative would make them.
  bool is_regular = true;
};

Description dense_floats(const Shape& shape) {
  return {shape, dnnl::memory::data_type::f32, dense_strides(shape)};
}

/// oneDNN 2 takes the operation in a `desc` of its own.
template <class Primitive, class... Operation>
typename Primitive::primitive_desc describe(const dnnl::convolution_forward::primitive_desc& forward,
                                            const Operation&... operation) {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  constexpr bool is_forward = std::is_same_v<Primitive, dnnl::convolution_forward>;
#if DNNL_VERSION_MAJOR >= 3
  if constexpr (is_forward) {
    return {host_engine(), operation..., attributes, true};
  } else {
    return {host_engine(), operation..., forward, attributes, true};
  }
#else
  if constexpr (is_forward) {
    return {typename Primitive::desc(operation...), attributes, host_engine(), true};
  } else {
    return {typename Primitive::desc(operation...), attributes, host_engine(), forward, true};
  }
#endif
}

/// Leaves the layouts to oneDNN. The description is empty if it has no kernel.
dnnl::primitive_desc describe(const Problem& p, Pass pass, const Description& bias) {
  const auto any = [](const Shape& shape) {
    return Description{shape, dnnl::memory::data_type::f32, dnnl::memory::format_tag::any};
  };
  constexpr auto direct = dnnl::algorithm::convolution_direct;
  const auto kind =
      pass == Pass::forward ? dnnl::prop_kind::forward_inference : dnnl::prop_kind::forward_training;
  auto forward = describe<dnnl::convolution_forward>({}, kind, direct, any(p.image), any(p.weights), bias,
                                                     any(p.result), p.strides, p.gaps, p.before, p.after);
  if (pass == Pass::forward || !forward) return forward;
  if (pass == Pass::image_gradient) {
    return describe<dnnl::convolution_backward_data>(forward, direct, any(p.image), any(p.weights),
                                                     any(p.result), p.strides, p.gaps, p.before, p.after);
  }
  return describe<dnnl::convolution_backward_weights>(forward, direct, any(p.image), any(p.weights),
                                                      any(p.result), p.strides, p.gaps, p.before, p.after);
}

/// An operand on its way between the caller's form and oneDNN's: by a cast to dense floats, and by a reorder
/// to blocks of channels. Each takes a place in the workspace, if it is needed.
struct Port {
  int argument = 0;
  Description plain;
  Description chosen;
  std::unique_ptr<TunedKernel> cast;
  std::optional<dnnl::reorder> reorder;
  Bytes plain_offset;
  Bytes chosen_offset;
};

class ConvolutionKernel final : public TunedKernel {
 public:
  ConvolutionKernel(const Call& call, const Problem& problem, dnnl::primitive_desc description,
                    Threads threads)
      : TunedKernel(threads), description_(std::move(description)) {
    reserve(description_.scratchpad_desc());
    switch (std::get<Convolution>(call.primitive).pass) {
      case Pass::forward:
        add_port(call, DNNL_ARG_SRC, problem.image);
        add_port(call, DNNL_ARG_WEIGHTS, problem.weights);
        if (call.inputs.size() > 2) add_port(call, DNNL_ARG_BIAS, call.inputs[2].shape);
        add_port(call, DNNL_ARG_DST, problem.result);
        break;
      case Pass::image_gradient:
        add_port(call, DNNL_ARG_DIFF_DST, problem.result);
        add_port(call, DNNL_ARG_WEIGHTS, problem.weights);
        add_port(call, DNNL_ARG_DIFF_SRC, problem.image);
        break;
      case Pass::weight_gradient:
        add_port(call, DNNL_ARG_SRC, problem.image);
        add_port(call, DNNL_ARG_DIFF_DST, problem.result);
        add_port(call, DNNL_ARG_DIFF_WEIGHTS, problem.weights);
    }
  }

  Bytes workspace() const override { return workspace_; }

  void compile() override {
    const ThreadCountScope scope(threads_);
    primitive_ = dnnl::primitive(description_);
    for (Port& port : ports_) {
      if (port.plain == port.chosen) continue;
      const bool is_output = &port == &ports_.back();
      port.reorder.emplace(dnnl::reorder::primitive_desc(host_engine(), is_output ? port.chosen : port.plain,
                                                         host_engine(),
                                                         is_output ? port.plain : port.chosen));
    }
  }

  void launch(const Arguments& arguments) const override {
    const ThreadCountScope scope(threads_);
    dnnl::stream stream(host_engine());
    std::unordered_map<int, dnnl::memory> operands{
        {DNNL_ARG_SCRATCHPAD, {description_.scratchpad_desc(), host_engine(), arguments.workspace}}};
    for (std::size_t i = 0; i < arguments.inputs.size(); ++i) {
      const Port& port = ports_[i];
      auto [plain, chosen] = place(port, arguments.inputs[i], arguments.workspace);
      if (port.cast) port.cast->launch({arguments.inputs.subspan(i, 1), address_of(plain)});
      if (port.reorder) port.reorder->execute(stream, plain, chosen);
      operands.emplace(port.argument, chosen);
    }
    const Port& port = ports_.back();
    auto [plain, chosen] = place(port, arguments.output, arguments.workspace);
    operands.emplace(port.argument, chosen);
    primitive_.execute(stream, operands);
    if (port.reorder) port.reorder->execute(stream, chosen, plain);
    stream.wait();
    std::byte* const computed[] = {address_of(plain)};
    if (port.cast) port.cast->launch({computed, arguments.output});
  }

 private:
  static std::byte* address_of(const dnnl::memory& memory) {
    return static_cast<std::byte*>(memory.get_data_handle());
  }

  static std::pair<dnnl::memory, dnnl::memory> place(const Port& port, std::byte* data,
                                                     std::byte* workspace) {
    const dnnl::memory plain(port.plain, host_engine(),
                             port.cast ? workspace + port.plain_offset.count() : data);
    if (!port.reorder) return {plain, plain};
    return {plain, {port.chosen, host_engine(), workspace + port.chosen_offset.count()}};
  }

  Bytes reserve(const Description& description) {
    return std::exchange(workspace_, workspace_ + memory::aligned(Bytes{description.get_size()}));
  }

  /// Ports are added in the order of the call's inputs, and then for its output.
  void add_port(const Call& call, int argument, const Shape& shape) {
    const bool is_output = ports_.size() == call.inputs.size();
    const Operand operand = is_output ? Operand::dense(call.output) : call.inputs[ports_.size()];
    Port port{argument, dense_floats(shape), description_.query_md(dnnl::query::exec_arg_md, argument)};
    if (operand.element != ElementType::float32 || !is_dense(operand.shape, operand.strides)) {
      const TensorType single{ElementType::float32, operand.shape};
      port.cast = tune_elementwise(
          is_output ? Call{Cast{}, {Operand::dense(single)}, call.output} : Call{Cast{}, {operand}, single},
          threads_);
      port.plain_offset = reserve(port.plain);
    }
    if (port.plain != port.chosen) port.chosen_offset = reserve(port.chosen);
    ports_.push_back(std::move(port));
  }

  dnnl::primitive_desc description_;
  dnnl::primitive primitive_;
  std::vector<Port> ports_;
  Bytes workspace_;
};

}  // namespace

std::unique_ptr<TunedKernel> tune_convolution(const Call& call, Threads threads) {
  const auto& convolution = std::get<Convolution>(call.primitive);
  const Problem problem(shapes_of(call), convolution);
  const auto is_empty = [](const Operand& input) { return element_count(input.shape) == 0; };
  if (!problem.is_regular || std::ranges::any_of(call.inputs, is_empty)) return nullptr;
  const ThreadCountScope scope(threads);
  const Description bias = call.inputs.size() > 2 ? dense_floats(call.inputs[2].shape) : Description{};
  dnnl::primitive_desc description = describe(problem, convolution.pass, bias);
  if (!description) return nullptr;
  return std::make_unique<ConvolutionKernel>(call, problem, std::move(description), threads);
}

}  // namespace troupe::kernels::host
