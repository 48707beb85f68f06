#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/elements.h"
#include "kernels/kernel.h"

namespace troupe::kernels::check {

/// An input and its values.
struct Sample {
  Operand operand;
  std::vector<std::byte> storage;
  std::int64_t first = 0;  ///< Where the first element lies in the storage, in elements.

  std::byte* data() {
    return storage.data() + first * static_cast<std::int64_t>(byte_width(operand.element));
  }
};

struct Case {
  std::string name;
  Call call;
  std::vector<Sample> inputs;

  /// Floats may differ by a few units in the last place of this plus their size. Without it, not at all.
  std::optional<double> noise;

  std::optional<std::size_t> overwritten;  ///< The input whose memory is the output.
  std::optional<Sample> weight;            ///< What the output starts as, if it is changed in place.
  std::optional<std::size_t>
      float32_from;  ///< The byte from which the output holds float32, whatever its type.
};

std::vector<Case> make_cases(std::uint64_t seed);

/// The part of them for attention, experts, boxes, chains, likelihoods and the gradients along rows.
void add_fused_cases(std::vector<Case>& cases, std::uint64_t seed);

/// The part for pages, sampling and products on packed weights.
void add_generation_cases(std::vector<Case>& cases, std::uint64_t seed);

/// The part for products and chains of integers.
void add_integer_cases(std::vector<Case>& cases, std::uint64_t seed);

/// An element of a dense tensor, of any type.
double value_at(const std::byte* data, ElementType element, std::int64_t index);

}  // namespace troupe::kernels::check
