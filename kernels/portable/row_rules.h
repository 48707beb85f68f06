#pragma once

#include "kernels/portable/rows.h"

// Softmax, normalisation, cross-entropy and their gradients, as rules for a RowWork.
namespace troupe::kernels::portable {

/// What the softmax of a row of scores subtracts, and what it then divides by.
template <class T>
struct Distribution {
  T peak;
  T total;  ///< 0 if all scores are minus infinity.

  /// `score` is a formula of `Count` inputs.
  template <int Count, class AnyRow, class Score>
  TROUPE_HOST_DEVICE static Distribution of(const AnyRow& row, Score score) {
    if constexpr (AnyRow::is_wide) {
      // One pass, since a vocabulary's rows would leave the cache between two.
      const Distribution all = row.template fold_runs<Count>(
          T(-INFINITY), score, Distribution{T(-INFINITY), 0}, [](const auto& run) { return of_run(run); },
          [](Distribution a, Distribution b) { return joined(a, b); });
      return {finite(all.peak), all.total};
    } else {
      const T shift =
          finite(row.template fold<Count>(T(-INFINITY), score, [](T a, T b) { return higher(a, b); }));
      return {shift, row.template sum<Count>([&](const Cell<T>& x) { return std::exp(score(x) - shift); })};
    }
  }

  TROUPE_HOST_DEVICE T operator()(T score) const { return total == 0 ? 0 : std::exp(score - peak) / total; }

 private:
  TROUPE_HOST_DEVICE static T higher(T a, T b) { return b > a ? b : a; }
  TROUPE_HOST_DEVICE static T finite(T highest) { return highest == T(-INFINITY) ? 0 : highest; }

  template <int Size>
  TROUPE_HOST_DEVICE static Distribution of_run(const Lanes<T, Size>& scores) {
    const T highest = scores.fold([](T a, T b) { return std::fmax(a, b); });
    const auto terms = Lanes<T, Size>::from([&](int i) { return std::exp(scores[i] - finite(highest)); });
    return {highest, terms.fold([](T a, T b) { return a + b; })};
  }

  TROUPE_HOST_DEVICE static Distribution joined(Distribution a, Distribution b) {
    const T highest = higher(a.peak, b.peak);
    return {highest,
            a.total * std::exp(a.peak - finite(highest)) + b.total * std::exp(b.peak - finite(highest))};
  }
};

/// What takes the first input's row to a mean of 0, if it is centered, and to a mean square of 1.
template <class T>
struct Standardizer {
  T mean;
  T factor;

  template <class AnyRow>
  TROUPE_HOST_DEVICE static Standardizer of(const AnyRow& row, const Normalize& settings) {
    const T count = T(row.length());
    const T middle =
        settings.centered ? row.template sum<1>([](const Cell<T>& x) { return x[0]; }) / count : 0;
    const T squares =
        row.template sum<1>([&](const Cell<T>& x) { return (x[0] - middle) * (x[0] - middle); });
    return {middle, 1 / std::sqrt(squares / count + T(settings.epsilon))};
  }

  TROUPE_HOST_DEVICE T operator()(T x) const { return (x - mean) * factor; }
};

struct SoftmaxRule : Softmax {
  template <class T, int Size, class Team>
  TROUPE_HOST_DEVICE void operator()(const Row<T, Size, Team>& row, const Buffers& /*buffers*/) const {
    const auto all = Distribution<T>::template of<1>(row, [](const Cell<T>& x) { return x[0]; });
    const T log_total = std::log(all.total);
    if (logarithm)
      return row.template write<1>([&](const Cell<T>& x) { return x[0] - all.peak - log_total; });
    row.template write<1>([&](const Cell<T>& x) { return std::exp(x[0] - all.peak) / all.total; });
  }
};

struct SoftmaxGradientRule : SoftmaxGradient {
  template <class T, int Size, class Team>
  TROUPE_HOST_DEVICE void operator()(const Row<T, Size, Team>& row, const Buffers& /*buffers*/) const {
    const T total = row.template sum<2>([&](const Cell<T>& x) { return logarithm ? x[1] : x[1] * x[0]; });
    row.template write<2>([&, scale = T(factor)](const Cell<T>& x) {
      return scale * (logarithm ? x[1] - std::exp(x[0]) * total : (x[1] - total) * x[0]);
    });
  }
};

struct AttentionWeightsRule {
  double scale;
  std::int64_t queries;
  std::int64_t diagonal;
  double soft_cap;
  AttentionWeights::Result result;

  template <class T, int Size, class Team>
  TROUPE_HOST_DEVICE void operator()(const Row<T, Size, Team>& row, const Buffers& /*buffers*/) const {
    const auto squashed = [&](T product) { return std::tanh(product * T(scale / soft_cap)); };
    if (result == AttentionWeights::Result::cap_gradient)
      return row.template write<2>(
          [&](const Cell<T>& x) { return x[1] * (1 - squashed(x[0]) * squashed(x[0])); });

    const auto score = [&, last_key = row.index() % queries + diagonal](const Cell<T>& x) {
      if (x.position > last_key) return T(-INFINITY);
      return (soft_cap > 0 ? squashed(x[0]) * T(soft_cap) : x[0] * T(scale)) + x[1];
    };
    const auto weight = Distribution<T>::template of<2>(row, score);
    if (result == AttentionWeights::Result::statistics)
      return row.write_one(weight.peak + std::log(weight.total));
    row.template write<2>([&](const Cell<T>& x) { return weight(score(x)); });
  }
};

struct NormalizeRule : Normalize {
  template <class T, int Size, class Team>
  TROUPE_HOST_DEVICE void operator()(const Row<T, Size, Team>& row, const Buffers& /*buffers*/) const {
    const auto standard = Standardizer<T>::of(row, *this);
    row.template write<3>([&](const Cell<T>& x) { return standard(x[0]) * x[1] + x[2]; });
  }
};

struct NormalizeGradientRule : NormalizeGradient {
  template <class T, int Size, class Team>
  TROUPE_HOST_DEVICE void operator()(const Row<T, Size, Team>& row, const Buffers& /*buffers*/) const {
    const auto standard = Standardizer<T>::of(row, normalize);
    if (gives_scale_terms)
      return row.template write<2>([&](const Cell<T>& x) { return standard(x[0]) * x[1]; });

    using Pair = Lanes<T, 2>;
    const Pair sums = row.template fold<3>(
        Pair{}, [&](const Cell<T>& x) { return Pair{{x[1] * x[2], x[1] * x[2] * standard(x[0])}}; },
        [](Pair a, Pair b) { return Pair{{a[0] + b[0], a[1] + b[1]}}; });
    const T shift = normalize.centered ? sums[0] / T(row.length()) : 0;
    const T slope = sums[1] / T(row.length());
    row.template write<4>([&](const Cell<T>& x) {
      return (x[1] * x[2] - shift - standard(x[0]) * slope) * standard.factor + x[3];
    });
  }
};

struct LogLikelihoodRule {
  bool wraps;
  bool gives_gradient;
  bool has_likelihoods;

  template <class T, int Size, class Team>
  TROUPE_HOST_DEVICE void operator()(const Row<T, Size, Team>& row, const Buffers& buffers) const {
    auto label = row.template element<std::int64_t>(1, 0);
    const bool is_known = buffers.admit(label, row.length(), wraps);
    // The likelihood of a label that is all but impossible has too few digits left to tell the others'.
    if (has_likelihoods && is_known && row.element(3, 0) > -32) {
      const T logit = row.element(0, label);
      row.synchronize();  // The output may be the logits' own memory.
      return row.template write<1>(
          [&, likelihood = row.element(3, 0), gradient = row.element(2, 0)](const Cell<T>& x) {
            return (x.position == label ? gradient : 0) - gradient * std::exp(x[0] - logit + likelihood);
          });
    }
    const auto probability = Distribution<T>::template of<1>(row, [](const Cell<T>& x) { return x[0]; });
    if (!gives_gradient)
      return row.write_one(is_known ? row.element(0, label) - probability.peak - std::log(probability.total)
                                    : T(0));
    const T gradient = is_known ? row.element(2, 0) : 0;
    row.template write<1>([&](const Cell<T>& x) {
      return (x.position == label ? gradient : 0) - gradient * probability(x[0]);
    });
  }
};

}  // namespace troupe::kernels::portable
