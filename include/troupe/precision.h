#pragma once

#include <string>
#include <string_view>

namespace troupe {

/// What floating-point values are computed in. Inputs and outputs keep the model's types, and so do float64
/// values and the tensors of users' own stages.
enum class Precision : unsigned char {
  model,  ///< The model's own types, except that one with 16-bit weights trains in bf16.
  fp32,
  tf32,  ///< As fp32, but a GPU may round the factors of products and convolutions to 11 bits.
  bf16,  ///< Products, convolutions and attention in bfloat16. Sums and trained weights stay in float32.
  fp16,  ///< Likewise in float16. Training scales the loss, and skips a step that overflows.
};

/// Reads one of the five names. Throws Refusal for any other.
Precision parse_precision(std::string_view name);

std::string to_string(Precision precision);

}  // namespace troupe
