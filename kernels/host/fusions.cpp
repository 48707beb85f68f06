#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/host/runs.h"
#include "kernels/host/tuned.h"

namespace troupe::kernels::host {
namespace {

/// Takes a run through all the links while it is in the first cache.
class ChainKernel final : public TunedKernel {
 public:
  ChainKernel(const Call& call, Threads threads)
      : TunedKernel(threads),
        links_(std::get<Chain>(call.primitive).links),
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
    const auto take = [&](float* buffer) {
      const std::size_t input = next++;
      return readers_[input].read(vectors_, arguments.inputs[input], first, count, buffer);
    };
    const Writer writer{links_.back().element, arguments.output};
    const float* value = take(buffers[0]);
    for (const Chain::Link& link : links_) {
      const bool is_last = &link == &links_.back();
      const float* operands[3]{};
      for (int place = 0, others = 0; place < link.operand_count(); ++place)
        operands[place] = place == link.position ? value : take(buffers[++others]);
      value = apply(link, operands, count, is_last ? writer.place(first, buffers[0]) : buffers[0]);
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

/// SoftmaxGradient and NormalizeGradient. Rows that are not runs of floats pass through the workspace.
class RowGradientKernel final : public TunedKernel {
 public:
  RowGradientKernel(const Call& call, Threads threads)
      : TunedKernel(threads),
        primitive_(call.primitive),
        readers_(call.inputs.begin(), call.inputs.end()),
        element_(call.output.element),
        length_(call.output.shape.back()),
        rows_(element_count(call.output.shape) / length_) {}

  Bytes workspace() const override {
    return Bytes{sizeof(float) * length_ * readers_.size() * threads_.count()};
  }

  void launch(const Arguments& arguments) const override {
    threads_.share(rows_, 4 * length_, [&](Share share) {
      float* buffers = floats(arguments.workspace) + share.member * std::ssize(readers_) * length_;
      const Writer writer{element_, arguments.output};
      for (std::int64_t first = share.first * length_; first < share.end * length_; first += length_) {
        const float* rows[4]{};
        for (std::int64_t i = 0; i < std::ssize(readers_); ++i)
          rows[i] = readers_[i].read(vectors_, arguments.inputs[i], first, length_, buffers + i * length_);
        float* output = writer.place(first, buffers);
        if (const auto* softmax = std::get_if<SoftmaxGradient>(&primitive_)) {
          vectors_.softmax_gradient(*softmax, rows[0], rows[1], length_, output);
        } else {
          vectors_.normalize_gradient(std::get<NormalizeGradient>(primitive_), rows[0], rows[1], rows[2],
                                      rows[3], length_, output);
        }
        writer.write(vectors_, first, length_, output);
      }
    });
  }

 private:
  Primitive primitive_;
  std::vector<Reader> readers_;
  ElementType element_;
  std::int64_t length_;
  std::int64_t rows_;
};

/// Gives the gradient if the call has its third input.
class LogLikelihoodKernel final : public TunedKernel {
 public:
  LogLikelihoodKernel(const Call& call, const LogLikelihood& settings, Threads threads)
      : TunedKernel(threads),
        wraps_(settings.wraps),
        logits_(call.inputs[0]),
        labels_(call.inputs[1].shape, {call.inputs[1].strides}),
        gradients_(call.inputs.back()),
        element_(call.output.element),
        length_(call.inputs[0].shape.back()),
        rows_(element_count(call.inputs[1].shape)) {}

  Bytes workspace() const override { return Bytes{sizeof(float) * length_ * threads_.count()}; }

  void launch(const Arguments& arguments) const override {
    const portable::Buffers faults{.fault = arguments.fault, .tag = arguments.tag};
    const Writer writer{element_, arguments.output};
    threads_.share(rows_, 4 * length_, [&](Share share) {
      float* buffer = floats(arguments.workspace) + share.member * length_;
      for (std::int64_t row = share.first; row < share.end; ++row) {
        std::int64_t label = portable::at<std::int64_t>(arguments.inputs[1], labels_(row)[0]);
        const bool is_known = faults.admit(label, length_, wraps_);
        const float* logits = logits_.read(vectors_, arguments.inputs[0], row * length_, length_, buffer);
        if (arguments.inputs.size() < 3) {
          const auto [shift, total] = vectors_.exponentiate(logits, 1, length_, nullptr);
          const float likelihood = is_known ? logits[label] - shift - std::log(total) : 0;
          writer.write(vectors_, row, 1, &likelihood);
          continue;
        }
        float widened = 0;
        const float gradient =
            is_known ? *gradients_.read(vectors_, arguments.inputs[2], row, 1, &widened) : 0;
        float* output = writer.place(row * length_, buffer);
        const float total = vectors_.exponentiate(logits, 1, length_, output).total;
        if (total != 0) vectors_.scale(output, -gradient / total, nullptr, length_, output);
        if (is_known) output[label] += gradient;
        writer.write(vectors_, row * length_, length_, output);
      }
    });
  }

 private:
  bool wraps_;
  Reader logits_;
  portable::Walk<1> labels_;
  Reader gradients_;
  ElementType element_;
  std::int64_t length_;
  std::int64_t rows_;
};

}  // namespace

std::unique_ptr<TunedKernel> tune_fusion(const Call& call, Threads threads) {
  if (std::holds_alternative<Chain>(call.primitive)) return std::make_unique<ChainKernel>(call, threads);
  if (!is_single(call.output.element)) return nullptr;
  if (const auto* forward = std::get_if<LogLikelihood>(&call.primitive))
    return std::make_unique<LogLikelihoodKernel>(call, *forward, threads);
  if (const auto* gradient = std::get_if<LogLikelihoodGradient>(&call.primitive))
    return std::make_unique<LogLikelihoodKernel>(call, gradient->likelihood, threads);
  return std::make_unique<RowGradientKernel>(call, threads);
}

}  // namespace troupe::kernels::host
