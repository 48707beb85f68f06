#include <algorithm>
#include <vector>

#include "kernels/host/runs.h"
#include "kernels/host/tuned.h"

namespace troupe::kernels::host {
namespace {

class ElementwiseKernel final : public TunedKernel {
 public:
  ElementwiseKernel(const Call& call, Threads threads)
      : TunedKernel(threads),
        primitive_(call.primitive),
        readers_(call.inputs.begin(), call.inputs.end()),
        element_(call.output.element),
        count_(element_count(call.output.shape)) {}

  void launch(const Arguments& arguments) const override {
    threads_.share(divide_up(count_, run_length), run_length, [&](Share share) {
      for (std::int64_t run = share.first; run < share.end; ++run) compute(arguments, run * run_length);
    });
  }

 private:
  void compute(const Arguments& arguments, std::int64_t first) const {
    const std::int64_t count = std::min(run_length, count_ - first);
    alignas(64) float buffers[3][run_length];
    const auto input = [&](int i) {
      return readers_[i].read(vectors_, arguments.inputs[i], first, count, buffers[i]);
    };
    const Writer writer{element_, arguments.output};
    float* output = writer.place(first, buffers[0]);
    const float* values = output;
    if (const auto* unary = std::get_if<Unary>(&primitive_)) {
      vectors_.unary(unary->function, input(0), count, output);
    } else if (const auto* binary = std::get_if<Binary>(&primitive_)) {
      vectors_.binary(binary->function, input(0), input(1), count, output);
    } else if (std::holds_alternative<Select>(primitive_)) {
      vectors_.select(input(0), input(1), input(2), count, output);
    } else {
      values = readers_[0].read(vectors_, arguments.inputs[0], first, count, output);
    }
    writer.write(vectors_, first, count, values);
  }

  Primitive primitive_;
  std::vector<Reader> readers_;
  ElementType element_;
  std::int64_t count_;
};

class UpdateKernel final : public TunedKernel {
 public:
  UpdateKernel(const Call& call, Threads threads)
      : TunedKernel(threads),
        update_(std::get<Update>(call.primitive)),
        count_(element_count(call.output.shape)) {}

  void launch(const Arguments& arguments) const override {
    const portable::Coefficients<float> coefficients(update_, &portable::at<double>(arguments.inputs[1], 0));
    threads_.share(divide_up(count_, run_length), 4 * run_length, [&](Share share) {
      const std::int64_t first = share.first * run_length;
      const auto input = [&](std::size_t i) {
        return i < arguments.inputs.size() ? floats(arguments.inputs[i]) + first : nullptr;
      };
      vectors_.update(coefficients, input(0), input(2), input(3),
                      std::min(share.end * run_length, count_) - first, floats(arguments.output) + first);
    });
  }

 private:
  Update update_;
  std::int64_t count_;
};

}  // namespace

std::unique_ptr<TunedKernel> tune_elementwise(const Call& call, Threads threads) {
  const auto fits = [](ElementType element) { return is_single(element) || element == ElementType::boolean; };
  const auto* unary = std::get_if<Unary>(&call.primitive);
  const auto* binary = std::get_if<Binary>(&call.primitive);
  const ElementType element = call.inputs.back().element;
  const auto [floating, other] = std::minmax(element, call.output.element);
  const bool is_quantizing = is_any_of<Cast>(call) && floating == ElementType::float32 && is_quantized(other);
  if (!is_quantizing && !(fits(element) && fits(call.output.element))) return nullptr;
  if (unary != nullptr && !(is_single(element) && is_vectorized(unary->function))) return nullptr;
  if (binary != nullptr && !(is_single(element) && is_vectorized(binary->function))) return nullptr;
  return std::make_unique<ElementwiseKernel>(call, threads);
}

std::unique_ptr<TunedKernel> tune_update(const Call& call, Threads threads) {
  if (call.output.element != ElementType::float32) return nullptr;
  return std::make_unique<UpdateKernel>(call, threads);
}

}  // namespace troupe::kernels::host
