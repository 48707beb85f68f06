#include "pipeline/generate/token_batch.h"

#include <cstring>

#include "kernels/sampling.h"

namespace troupe::pipeline {
namespace {

using kernels::page_tokens;

kernels::SamplingSettings settings_of(const Sequence& sequence) {
  const GenerationOptions& options = sequence.options;
  // The kernels take its reciprocal in float32.
  const double temperature = options.temperature > 0 ? std::clamp(*options.temperature, 1e-20, 1e20) : 0;
  return {options.repetition_penalty,
          temperature,
          static_cast<double>(options.top_k),
          options.top_p,
          sequence.uniform(),
          static_cast<double>(options.alternatives)};
}

}  // namespace

TokenBatch::TokenBatch(std::span<const Chunk> chunks, graph::BatchShape padded, std::int64_t context,
                       std::int64_t vocabulary)
    : shape(padded) {
  namespace batch = graph::batch;
  for (const auto& [name, type] : graph::batch_inputs(shape, context, vocabulary))
    std::ranges::fill((inputs[name] = Tensor{type}).bytes(), std::byte{});
  const auto input = [&](std::string_view name) -> const Tensor& { return inputs.find(name)->second; };
  const auto list = [&](std::string_view name) { return input(name).values<std::int64_t>(); };
  const std::span tokens = list(batch::tokens);
  const std::span positions = list(batch::positions);
  const std::span sequences = list(batch::sequences);
  const std::span slots = list(batch::slots);
  const std::span settings{
      reinterpret_cast<kernels::SamplingSettings*>(input(batch::settings).bytes().data()),
      static_cast<std::size_t>(shape.sampled)};
  std::ranges::fill(sequences, -1);
  std::ranges::fill(slots, -1);
  std::ranges::fill(settings, kernels::SamplingSettings{});

  std::int64_t place = 0;
  for (const Chunk& chunk : chunks) {
    const Sequence& sequence = *chunk.sequence;
    const std::int64_t table = &chunk - chunks.data();
    std::ranges::copy(sequence.pages, input(batch::tables).rows(table, 1).values<PageId>().begin());
    for (std::int64_t position = chunk.first; position < chunk.first + chunk.count; ++position, ++place) {
      tokens[place] = sequence.tokens[position];
      positions[place] = position;
      sequences[place] = table;
      slots[place] = sequence.pages[position / page_tokens] * page_tokens + position % page_tokens;
    }
    (chunk.count == 1 && chunk.first >= sequence.prompt_length && chunk.samples() ? decodes
                                                                                  : prompt_tokens) +=
        chunk.count;
    if (!chunk.samples()) continue;

    const std::int64_t row = shape.sampled == shape.tokens ? place - 1 : std::ssize(sampled);
    sampled.emplace_back(chunk.sequence, row);
    list(batch::sampled)[row] = place - 1;
    settings[row] = settings_of(sequence);
    if (sequence.options.repetition_penalty == 1) continue;
    const std::span seen = input(batch::seen).rows(row, 1).bytes();
    for (const TokenId token : sequence.tokens) seen[token / 8] |= std::byte{1} << token % 8;
  }
}

}  // namespace troupe::pipeline
