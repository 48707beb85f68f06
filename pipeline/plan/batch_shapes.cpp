#include "pipeline/plan/batch_shapes.h"

#include <bit>
#include <ranges>
#include <utility>

namespace troupe::pipeline {
namespace {

/// From `first` up, with so many to each doubling, and then `last`.
std::vector<std::int64_t> sizes_up_to(std::int64_t first, std::int64_t last, std::uint64_t per_octave) {
  std::vector<std::int64_t> sizes;
  for (std::uint64_t size = first; std::cmp_less(size, last);
       size += std::max<std::uint64_t>(std::bit_floor(size) / per_octave, 1))
    sizes.push_back(static_cast<std::int64_t>(size));
  sizes.push_back(last);
  return sizes;
}

}  // namespace

BatchShapes::BatchShapes(std::int64_t tokens, std::int64_t sequences, std::int64_t stages) {
  const std::int64_t sampled_max = std::clamp<std::int64_t>(tokens / 2, 1, divide_up(sequences, stages));
  // Decoding is most of the work, so its sizes lie closer together.
  for (const std::int64_t size : sizes_up_to(1, sampled_max, 4)) shapes_.push_back({size, size});
  for (const std::int64_t size : sizes_up_to(8, tokens, 2)) {
    for (std::int64_t sampled = 1; size > 1; sampled *= 4) {
      if (std::min(sampled, sampled_max) < size) shapes_.push_back({size, std::min(sampled, sampled_max)});
      if (sampled >= sampled_max) break;
    }
  }
}

graph::BatchShape BatchShapes::holding(graph::BatchShape needed) const {
  const auto has_room = [&](graph::BatchShape shape) {
    return shape.tokens >= needed.tokens && shape.sampled >= needed.sampled;
  };
  // The output projection takes about a quarter of a small model's work, and less of a large one's.
  const auto work_of = [](graph::BatchShape shape) { return 4 * shape.tokens + shape.sampled; };
  return std::ranges::min(shapes_ | std::views::filter(has_room), {}, work_of);
}

std::int64_t BatchShapes::filled_by(graph::BatchShape needed) const {
  std::int64_t most = 0;
  for (const graph::BatchShape shape : shapes_) {
    if (shape.tokens <= needed.tokens && shape.sampled >= needed.sampled) most = std::max(most, shape.tokens);
  }
  return most;
}

}  // namespace troupe::pipeline
