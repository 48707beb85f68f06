#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/host/runs.h"
#include "kernels/host/tuned.h"

namespace troupe::kernels::host {
namespace {

/// Softmax, Normalize and their gradients. Rows that are not runs of floats pass through the workspace.
class RowKernel final : public TunedKernel {
 public:
  RowKernel(const Call& call, Threads threads)
      : TunedKernel(threads),
        primitive_(call.primitive),
        readers_(call.inputs.begin(), call.inputs.end()),
        element_(call.output.element),
        length_(call.output.shape.back()),
        rows_(element_count(call.output.shape) / length_),
        is_direct_(
            is_any_of<Softmax, Normalize>(call) &&
            std::ranges::all_of(readers_, [&](const Reader& input) { return input.is_direct(length_); })) {}

  Bytes workspace() const override {
    return Bytes{sizeof(float) * buffered() * readers_.size() * threads_.count()};
  }

  void launch(const Arguments& arguments) const override {
    threads_.share(rows_, 4 * length_, [&](Share share) {
      float* buffers = floats(arguments.workspace) + share.member * std::ssize(readers_) * buffered();
      const auto input = [&](int i, std::int64_t first) -> const float* {
        if (i >= std::ssize(readers_)) return nullptr;
        return readers_[i].read(vectors_, arguments.inputs[i], first, length_, buffers + i * buffered());
      };
      const auto* normalize = std::get_if<Normalize>(&primitive_);
      const float* scale = normalize != nullptr ? input(1, 0) : nullptr;
      const float* bias = normalize != nullptr ? input(2, 0) : nullptr;
      const Writer writer{element_, arguments.output};
      for (std::int64_t first = share.first * length_; first < share.end * length_; first += length_) {
        float* output = writer.place(first, buffers);
        const float* x = input(0, first);
        if (normalize != nullptr) {
          vectors_.normalize(*normalize, x, scale, bias, length_, output);
        } else if (const auto* softmax = std::get_if<Softmax>(&primitive_)) {
          vectors_.softmax(softmax->logarithm, x, length_, output);
        } else if (const auto* gradient = std::get_if<SoftmaxGradient>(&primitive_)) {
          vectors_.softmax_gradient(*gradient, x, input(1, first), length_, output);
        } else {
          vectors_.normalize_gradient(std::get<NormalizeGradient>(primitive_), x, input(1, first),
                                      input(2, first), input(3, first), length_, output);
        }
        writer.write(vectors_, first, length_, output);
      }
    });
  }

 private:
  std::int64_t buffered() const { return is_direct_ ? 0 : length_; }

  Primitive primitive_;
  std::vector<Reader> readers_;
  ElementType element_;
  std::int64_t length_;
  std::int64_t rows_;
  bool is_direct_;
};

/// Gives the gradient if the call has its third input.
class LogLikelihoodKernel final : public TunedKernel {
 public:
  LogLikelihoodKernel(const Call& call, const LogLikelihood& settings, Threads threads)
      : TunedKernel(threads),
        wraps_(settings.wraps),
        logits_(call.inputs[0]),
        labels_(call.inputs[1].shape, {call.inputs[1].strides}),
        gradients_(call.inputs[call.inputs.size() > 2 ? 2 : 0]),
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

/// The operand with the folded axes moved to the front, or to the back.
Operand regroup(const Operand& x, const Axes& axes, bool folded_first) {
  Operand moved{x.element};
  for (const bool takes_folded : {folded_first, !folded_first}) {
    for (std::int64_t axis = 0; axis < std::ssize(x.shape); ++axis) {
      if (std::ranges::binary_search(axes, axis) != takes_folded) continue;
      moved.shape.push_back(x.shape[axis]);
      moved.strides.push_back(x.strides[axis]);
    }
  }
  return moved;
}

/// Whether enough results lie side by side to fold them together, a vector at a time.
bool has_columns(const Operand& x, const Shape& results) {
  const portable::Walk<1> walk(results, {x.strides});
  return walk.size() >= 8 && (walk.stride(0) == 1 || element_count(x.shape) < 8 * element_count(results));
}

class ReduceKernel final : public TunedKernel {
 public:
  ReduceKernel(const Call& call, const Reduce& reduce, Threads threads)
      : TunedKernel(threads),
        reduction_(reduce.reduction),
        squares_(reduce.squares),
        element_(call.output.element),
        by_columns_(has_columns(call.inputs[0], call.output.shape)),
        reader_(regroup(call.inputs[0], reduce.axes, by_columns_)),
        results_(element_count(call.output.shape)),
        length_(element_count(call.inputs[0].shape) / results_) {}

  void launch(const Arguments& arguments) const override {
    threads_.share(results_, length_, [&](Share share) {
      const Writer writer{element_, arguments.output};
      alignas(64) float totals[run_length];
      for (std::int64_t first = share.first; first < share.end; first += run_length) {
        const std::int64_t count = std::min(run_length, share.end - first);
        if (by_columns_) {
          fold_columns(arguments.inputs[0], first, count, totals);
        } else {
          for (std::int64_t i = 0; i < count; ++i) totals[i] = fold_row(arguments.inputs[0], first + i);
        }
        writer.write(vectors_, first, count, totals);
      }
    });
  }

 private:
  float identity() const { return portable::identity_of<float>(reduction_, element_); }

  const float* terms(std::byte* data, std::int64_t first, std::int64_t count, float* buffer) const {
    const float* run = reader_.read(vectors_, data, first, count, buffer);
    if (!squares_) return run;
    vectors_.binary(BinaryFunction::multiply, run, run, count, buffer);
    return buffer;
  }

  float fold_row(std::byte* data, std::int64_t row) const {
    alignas(64) float buffer[run_length];
    double total = identity();
    for (std::int64_t first = 0; first < length_; first += run_length) {
      const std::int64_t count = std::min(run_length, length_ - first);
      const float* run = terms(data, row * length_ + first, count, buffer);
      total = portable::combine<double>(reduction_, total, vectors_.fold(reduction_, run, count));
    }
    return static_cast<float>(total);
  }

  void fold_columns(std::byte* data, std::int64_t first, std::int64_t count, float* totals) const {
    // Blocks keep the rounding error of a long sum small.
    constexpr std::int64_t block = 128;
    alignas(64) float buffer[run_length];
    alignas(64) float parts[run_length];
    std::fill_n(totals, count, identity());
    for (std::int64_t start = 0; start < length_; start += block) {
      std::fill_n(parts, count, identity());
      for (std::int64_t row = start; row < std::min(start + block, length_); ++row) {
        const float* run = terms(data, row * results_ + first, count, buffer);
        vectors_.binary(function_of(reduction_), parts, run, count, parts);
      }
      vectors_.binary(function_of(reduction_), totals, parts, count, totals);
    }
  }

  Reduction reduction_;
  bool squares_;
  ElementType element_;
  bool by_columns_;
  Reader reader_;
  std::int64_t results_;
  std::int64_t length_;
};

}  // namespace

std::unique_ptr<TunedKernel> tune_rows(const Call& call, Threads threads) {
  if (const auto* forward = std::get_if<LogLikelihood>(&call.primitive))
    return std::make_unique<LogLikelihoodKernel>(call, *forward, threads);
  if (const auto* gradient = std::get_if<LogLikelihoodGradient>(&call.primitive))
    return std::make_unique<LogLikelihoodKernel>(call, gradient->likelihood, threads);
  return std::make_unique<RowKernel>(call, threads);
}

std::unique_ptr<TunedKernel> tune_reduce(const Call& call, Threads threads) {
  return std::make_unique<ReduceKernel>(call, std::get<Reduce>(call.primitive), threads);
}

}  // namespace troupe::kernels::host
