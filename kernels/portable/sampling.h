#pragma once

#include "kernels/portable/work.h"
#include "kernels/sampling.h"

namespace troupe::kernels::portable {

/// A team chooses one row's token. It sorts nothing: top-k and top-p each keep the scores from some least one
/// up, which a bisection finds.
struct SampleWork {
  static constexpr Form form = Form::rows;
  static constexpr Types types = Types::single;

  ElementType element;
  std::int64_t length;
  Offsets<2> logit_strides;
  Offsets<2> seen_strides;

  /// A token, with a score that orders it. Of equal scores the earlier token wins.
  struct Ranked {
    float score;
    std::int32_t token;

    TROUPE_HOST_DEVICE bool beats(const Ranked& other) const {
      return score > other.score || (score == other.score && token < other.token);
    }
  };

  /// Floats in their order, as integers.
  TROUPE_HOST_DEVICE static std::int64_t rank_of(float score) {
    const std::int64_t magnitude = same_bits<std::uint32_t>(score) & 0x7fffffffU;
    return score < 0 ? -magnitude : magnitude;
  }

  /// The greatest number from `low` to below `high` that `holds`, as all before it do.
  template <class Holds>
  TROUPE_HOST_DEVICE static std::int64_t last_that(std::int64_t low, std::int64_t high, Holds holds) {
    while (high - low > 1) {
      const std::int64_t middle = low + (high - low) / 2;
      (holds(middle) ? low : high) = middle;
    }
    return low;
  }

  /// The best token that `after` beats, if that is given.
  template <class Team, class Score>
  TROUPE_HOST_DEVICE Ranked best(const Team& team, Score score_of, const Ranked* after = nullptr) const {
    const Ranked worst{-INFINITY, static_cast<std::int32_t>(length - 1)};
    const auto candidate = [&](std::int64_t token) {
      const Ranked own{score_of(token), static_cast<std::int32_t>(token)};
      return own.beats(worst) && (after == nullptr || after->beats(own)) ? own : worst;
    };
    return team.fold(length, worst, candidate, [](Ranked a, Ranked b) { return b.beats(a) ? b : a; });
  }

  template <class Team, class Score>
  TROUPE_HOST_DEVICE std::int64_t draw(const Team& team, Score score_of, float peak,
                                       const SamplingSettings& settings) const {
    const auto coldness = static_cast<float>(1 / settings.temperature);
    const auto mass = [&](std::int64_t least, std::int64_t end) {
      return sum_over<double>(team, end, [&](std::int64_t token) -> double {
        const float score = score_of(token);
        return rank_of(score) >= least ? std::exp((score - peak) * coldness) : 0;
      });
    };
    std::int64_t least = rank_of(-INFINITY);
    if (settings.top_k > 0) {
      least = last_that(least, rank_of(peak) + 1, [&](std::int64_t tried) {
        const auto is_kept = [&](std::int64_t token) { return rank_of(score_of(token)) >= tried ? 1 : 0; };
        return sum_over<int>(team, length, is_kept) >= settings.top_k;
      });
    }
    if (settings.top_p < 1) {
      const double wanted = settings.top_p * mass(least, length);
      least = last_that(least, rank_of(peak) + 1,
                        [&](std::int64_t tried) { return mass(tried, length) >= wanted; });
    }
    const double target = settings.uniform * mass(least, length);
    return last_that(0, length, [&](std::int64_t token) { return mass(least, token) <= target; });
  }

  template <class T, class Team>
  TROUPE_HOST_DEVICE void row(const Team& team, const Buffers& buffers, std::int64_t index) const {
    const SamplingSettings settings = at<SamplingSettings>(buffers.inputs[1], index);
    const auto logit_of = [&](std::int64_t token) {
      return load<float>(buffers.inputs[0], element, index * logit_strides[0] + token * logit_strides[1]);
    };
    const auto score_of = [&](std::int64_t token) {
      const std::int64_t byte = index * seen_strides[0] + token / 8 * seen_strides[1];
      const bool is_penalized = settings.repetition_penalty != 1 &&
                                (at<std::uint8_t>(buffers.inputs[2], byte) >> token % 8 & 1) != 0;
      return is_penalized ? settings.penalized(logit_of(token)) : logit_of(token);
    };
    Ranked likeliest = best(team, logit_of);
    const double normalizer =
        likeliest.score + std::log(sum_over<double>(team, length, [&](std::int64_t token) {
          return double{std::exp(logit_of(token) - likeliest.score)};
        }));
    const auto write = [&](SampledToken::Choice& choice, std::int64_t token) {
      team.each(1,
                [&](std::int64_t) { choice = {static_cast<double>(token), logit_of(token) - normalizer}; });
    };

    auto& result = at<SampledToken>(buffers.output, index);
    const Ranked favourite = settings.repetition_penalty != 1 ? best(team, score_of) : likeliest;
    write(result.chosen,
          settings.temperature > 0 ? draw(team, score_of, favourite.score, settings) : favourite.token);
    for (int place = 0; place < SampledToken::alternatives_max; ++place) {
      if (place >= settings.alternative_count) {
        team.each(1, [&](std::int64_t) { result.alternatives[place] = {}; });
        continue;
      }
      if (place > 0) likeliest = best(team, logit_of, &likeliest);
      write(result.alternatives[place], likeliest.token);
    }
  }
};

}  // namespace troupe::kernels::portable
