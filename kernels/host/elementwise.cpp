#include <algorithm>
#include <vector>

#include "kernels/host/runs.h"
#include "kernels/host/tuned.h"

namespace troupe::kernels::host {
namespace {

/// Any other elementwise call is a chain of one link.
std::vector<Chain::Link> links_of(const Call& call) {
  using Kind = Chain::Link::Kind;
  const ElementType element = call.output.element;
  if (const auto* chain = std::get_if<Chain>(&call.primitive)) return chain->links;
  if (const auto* unary = std::get_if<Unary>(&call.primitive))
    return {{.kind = Kind::unary, .unary = unary->function, .element = element}};
  if (const auto* binary = std::get_if<Binary>(&call.primitive))
    return {{.kind = Kind::binary, .binary = binary->function, .element = element}};
  return {{.kind = is_any_of<Select>(call) ? Kind::select : Kind::cast, .element = element}};
}

/// Takes a run through all the links while it is in the first cache.
class ElementwiseKernel final : public TunedKernel {
 public:
  ElementwiseKernel(const Call& call, Threads threads)
      : TunedKernel(threads),
        links_(links_of(call)),
        readers_(call.inputs.begin(), call.inputs.end()),
        count_(element_count(call.output.shape)) {}

  void launch(const Arguments& arguments) const override {
    threads_.share(divide_up(count_, run_length), run_length * std::ssize(links_), [&](Share share) {
      for (std::int64_t run = share.first; run < share.end; ++run) compute(arguments, run * run_length);
    });
  }

 private:
  void compute(const Arguments& arguments, std::int64_t first) const {
    const std::int64_t count = std::min(run_length, count_ - first);
    alignas(64) float buffers[3][run_length];
    std::size_t next = 0;
    const auto take = [&](float* buffer, std::int64_t length) {
      const std::size_t input = next++;
      return readers_[input].read(vectors_, arguments.inputs[input], first, length, buffer);
    };
    const Writer writer{links_.back().element, arguments.output};
    const bool only_casts = links_.size() == 1 && links_.front().kind == Chain::Link::Kind::cast;
    const float* value = take(only_casts ? writer.place(first, buffers[0]) : buffers[0], count);
    for (const Chain::Link& link : links_) {
      const bool is_last = &link == &links_.back();
      float* const output = is_last ? writer.place(first, buffers[0]) : buffers[0];
      if (link.kind == Chain::Link::Kind::binary && link.binary != BinaryFunction::power &&
          link.position == 0 && readers_[next].is_uniform()) {
        vectors_.binary_with_number(link.binary, value, *take(buffers[1], 1), count, output);
        value = output;
      } else {
        const float* operands[3]{};
        for (int place = 0, others = 0; place < link.operand_count(); ++place)
          operands[place] = place == link.position ? value : take(buffers[++others], count);
        value = apply(link, operands, count, output);
      }
      if (is_last || link.element == ElementType::float32) continue;
      auto* narrowed = reinterpret_cast<std::byte*>(buffers[1]);
      vectors_.narrow(link.element, value, count, narrowed);
      vectors_.widen(link.element, narrowed, 1, count, buffers[0]);
      value = buffers[0];
    }
    writer.write(vectors_, first, count, value);
  }

  const float* apply(const Chain::Link& link, const float* const* operands, std::int64_t count,
                     float* output) const {
    switch (link.kind) {
      case Chain::Link::Kind::cast: return operands[0];
      case Chain::Link::Kind::unary: vectors_.unary(link.unary, operands[0], count, output); break;
      case Chain::Link::Kind::binary:
        vectors_.binary(link.binary, operands[0], operands[1], count, output);
        break;
      case Chain::Link::Kind::select: vectors_.select(operands[0], operands[1], operands[2], count, output);
    }
    return output;
  }

  std::vector<Chain::Link> links_;
  std::vector<Reader> readers_;
  std::int64_t count_;
};

class UpdateKernel final : public TunedKernel {
 public:
  UpdateKernel(const Call& call, Threads threads)
      : TunedKernel(threads),
        update_(std::get<Update>(call.primitive)),
        count_(element_count(call.output.shape)) {}

  void launch(const Arguments& arguments) const override {
    const portable::Coefficients<float> coefficients(update_, arguments.inputs[1]);
    if (coefficients.skips()) {
      std::fill_n(floats(arguments.inputs[0]), count_, 0.0F);
      return;
    }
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
  if (is_any_of<Chain>(call) || as_link(call, 0)) return std::make_unique<ElementwiseKernel>(call, threads);
  const auto* unary = std::get_if<Unary>(&call.primitive);
  const auto* binary = std::get_if<Binary>(&call.primitive);
  const bool suits = (unary != nullptr && is_vectorized(unary->function)) ||
                     (binary != nullptr && is_vectorized(binary->function)) ||
                     (is_any_of<Cast>(call) && call.inputs[0].element == call.output.element);
  return suits && is_single(call.inputs[0].element) ? std::make_unique<ElementwiseKernel>(call, threads)
                                                    : nullptr;
}

std::unique_ptr<TunedKernel> tune_update(const Call& call, Threads threads) {
  if (call.output.element != ElementType::float32) return nullptr;
  return std::make_unique<UpdateKernel>(call, threads);
}

}  // namespace troupe::kernels::host
