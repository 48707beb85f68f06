#include "kernels/sampling.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

#include "kernels/host/runs.h"
#include "kernels/host/tuned.h"

namespace troupe::kernels::host {
namespace {

class SampleKernel final : public TunedKernel {
 public:
  SampleKernel(const Call& call, Threads threads)
      : TunedKernel(threads), logits_(call.inputs[0]), seen_(call.inputs[2]), length_(logits_.shape[1]) {}

  Bytes workspace() const override {
    return Bytes{3 * sizeof(float) * length_} * std::min<std::int64_t>(threads_.count(), logits_.shape[0]);
  }

  void launch(const Arguments& arguments) const override {
    threads_.share(logits_.shape[0], length_, [&](Share share) {
      for (std::int64_t row = share.first; row < share.end; ++row)
        choose(arguments, row, floats(arguments.workspace) + 3 * length_ * share.member);
    });
  }

 private:
  void choose(const Arguments& arguments, std::int64_t row, float* scratch) const {
    const auto& settings = portable::at<SamplingSettings>(arguments.inputs[1], row);
    const Matrix logits =
        Matrix{arguments.inputs[0], logits_.element, logits_.strides[0], logits_.strides[1]}.from(row, 0);
    const std::span scores{scratch, static_cast<std::size_t>(length_)};
    unpack(vectors_, logits, 1, length_, scratch, 0);
    const auto [shift, total] = vectors_.exponentiate(scratch, 1, length_, nullptr);
    const double normalizer = shift + std::log(double{total});
    const auto choice = [&](std::int64_t token) {
      const float logit = portable::load<float>(logits.data, logits.element, token * logits.column_stride);
      return SampledToken::Choice{static_cast<double>(token), logit - normalizer};
    };

    auto& result = portable::at<SampledToken>(arguments.output, row) = {.chosen = {0, NAN}};
    if (!std::isfinite(normalizer)) return;  // Nor could such scores be sorted.
    int likeliest[SampledToken::alternatives_max];
    const std::span wanted{likeliest, static_cast<std::size_t>(settings.alternative_count)};
    std::ranges::partial_sort_copy(
        std::views::iota(0, wanted.empty() ? 0 : static_cast<int>(length_)), wanted,
        [&](int a, int b) { return scores[a] > scores[b] || (scores[a] == scores[b] && a < b); });
    std::ranges::transform(wanted, result.alternatives, choice);

    float peak = shift;
    if (settings.repetition_penalty != 1) {
      penalize(settings, arguments.inputs[2] + row * seen_.strides[0], scores);
      peak = vectors_.fold(Reduction::maximum, scratch, length_);
    }
    result.chosen = choice(settings.temperature > 0 ? draw(settings, scores, scratch + length_)
                                                    : std::ranges::find(scores, peak) - scores.begin());
  }

  void penalize(const SamplingSettings& settings, const std::byte* seen, std::span<float> scores) const {
    for (std::int64_t byte = 0; byte < seen_.shape[1]; ++byte) {
      auto bits = std::to_integer<unsigned>(seen[byte * seen_.strides[1]]);
      for (std::int64_t token = 8 * byte; bits != 0 && token < length_; ++token, bits >>= 1U) {
        if ((bits & 1U) != 0) scores[token] = settings.penalized(scores[token]);
      }
    }
  }

  /// `scratch` has room for two rows.
  std::int64_t draw(const SamplingSettings& settings, std::span<const float> scores, float* scratch) const {
    const std::span weights{scratch, scores.size()};
    const std::span spare{scratch + length_, scores.size()};
    vectors_.exponentiate(scores.data(), static_cast<float>(1 / settings.temperature), length_, scratch);
    if (settings.top_k > 0 && settings.top_k < static_cast<double>(length_)) {
      const std::span kept = spare.first(static_cast<std::size_t>(settings.top_k));
      std::ranges::partial_sort_copy(scores, kept, std::greater{});
      for (std::size_t token = 0; token < scores.size(); ++token)
        weights[token] = scores[token] < kept.back() ? 0 : weights[token];
    }
    if (settings.top_p < 1) {
      const float least = least_in_nucleus(weights, settings.top_p, spare);
      for (float& weight : weights) weight = weight < least ? 0 : weight;
    }
    double rest = settings.uniform * std::reduce(weights.begin(), weights.end(), 0.0, std::plus<double>{});
    std::int64_t chosen = 0;
    for (std::int64_t token = 0; token < length_ && rest >= 0; ++token) {
      if (weights[token] > 0) chosen = token;
      rest -= weights[token];
    }
    return chosen;
  }

  static float least_in_nucleus(std::span<const float> weights, double share, std::span<float> spare) {
    const double total = std::reduce(weights.begin(), weights.end(), 0.0, std::plus<double>{});
    // All that are smaller than this cannot add up to what is left out, which leaves few to sort.
    const double negligible = (1 - share) * total / static_cast<double>(weights.size()) / 2;
    const std::span candidates{spare.begin(), std::ranges::copy_if(weights, spare.begin(), [&](float weight) {
                                                return weight >= negligible;
                                              }).out};
    std::ranges::sort(candidates, std::greater{});
    double rest = share * total;
    const auto last = std::ranges::find_if(candidates, [&](float weight) { return (rest -= weight) <= 0; });
    return last != candidates.end() ? *last : 0;
  }

  Operand logits_;
  Operand seen_;
  std::int64_t length_;
};

}  // namespace

std::unique_ptr<TunedKernel> tune_sampling(const Call& call, Threads threads) {
  return std::make_unique<SampleKernel>(call, threads);
}

}  // namespace troupe::kernels::host
