#pragma once

#include <cstdint>

#include "base/host_device.h"

// The rows of a SampleToken. Every field is a float64, so that they travel as tensors.
namespace troupe::kernels {

/// The steps apply in the order of the fields, as in the `transformers` library. Ties stay together.
struct SamplingSettings {
  double repetition_penalty = 1;  ///< Divides a seen token's positive logit, and multiplies a negative one.
  double temperature = 0;         ///< 0 takes the first of the likeliest tokens, and skips what follows.
  double top_k = 0;               ///< 0 keeps all.
  double top_p = 1;
  double uniform = 0;  ///< In [0, 1): the token is the first at which the cumulative probability exceeds it.
  double alternative_count = 0;

  TROUPE_HOST_DEVICE float penalized(float logit) const {
    const auto penalty = static_cast<float>(repetition_penalty);
    return logit < 0 ? logit * penalty : logit / penalty;
  }
};

/// Its log-probabilities are the model's own, before any of those steps. They are not finite if the logits
/// give no distribution.
struct SampledToken {
  static constexpr int alternatives_max = 20;

  struct Choice {
    double token = 0;
    double log_probability = 0;
  };

  Choice chosen;
  Choice alternatives[alternatives_max];  ///< The likeliest first. Those not asked for are zeros.
};

template <class Row>
inline constexpr std::int64_t fields_in = sizeof(Row) / sizeof(double);

}  // namespace troupe::kernels
