#include "pipeline/generate/batcher.h"

#include <algorithm>
#include <utility>

namespace troupe::pipeline {
namespace {

/// Fewer tokens than this take about as long as the reading of the weights does.
constexpr std::int64_t chunk_tokens_min = 32;

/// With more padding than this, a micro-batch is cut to the next smaller shape.
constexpr std::int64_t padding_max = 8;

std::int64_t pages_lacking(const Sequence& sequence) {
  return divide_up(sequence.length(), kernels::page_tokens) - std::ssize(sequence.pages);
}

graph::BatchShape sizes_of(const std::vector<Chunk>& chunks) {
  graph::BatchShape sizes{0, 0};
  for (const Chunk& chunk : chunks) {
    sizes.tokens += chunk.count;
    sizes.sampled += chunk.samples() ? 1 : 0;
  }
  return sizes;
}

std::span<const TokenId> tokens_of_page(const Sequence& sequence, std::int64_t page) {
  return std::span{sequence.tokens}.subspan(page * kernels::page_tokens, kernels::page_tokens);
}

}  // namespace

void Batcher::set_limits(Limits limits) {
  limits_ = std::move(limits);
  for (std::size_t place = running_.size(); place-- > 0;) {
    if (std::ranges::max(running_[place]->pages) >= limits_.page_count) preempt(place);
  }
  pool_.resize(limits_.page_count, limits_.idle_pages_max);
}

void Batcher::remove(const SharedSequence& sequence) {
  if (std::erase(running_, sequence) == 0) std::erase(waiting_, sequence);
  release(*sequence);
}

std::vector<SharedSequence> Batcher::take_all() {
  std::vector<SharedSequence> all = std::exchange(running_, {});
  std::ranges::move(std::exchange(waiting_, {}), std::back_inserter(all));
  for (const SharedSequence& sequence : all) {
    release(*sequence);
    sequence->awaits_token = false;
  }
  return all;
}

std::optional<Batcher::Selection> Batcher::next(std::int64_t in_flight) {
  // One more, of prompts alone, keeps the first stage busy while tokens come back from the last.
  if (in_flight > limits_.stages) return std::nullopt;
  find_room_for_decodes();
  std::vector<Chunk> chunks = ready_decodes();
  if (in_flight == limits_.stages && (!chunks.empty() || limits_.stages == 1)) return std::nullopt;
  ++turn_;
  for (const Chunk& chunk : chunks) commit(chunk);
  add_prompts(chunks);
  if (chunks.empty()) return std::nullopt;
  const graph::BatchShape shape = limits_.shapes.holding(sizes_of(chunks));
  return Selection{std::move(chunks), shape};
}

void Batcher::find_room_for_decodes() {
  for (std::size_t place = 0; place < running_.size(); ++place) {
    if (pages_lacking(*running_[place]) == 0) continue;
    while (place < running_.size() && pool_.available() == 0) preempt(running_.size() - 1);
    if (place < running_.size()) running_[place]->pages.push_back(pool_.take());
  }
}

/// Those that have waited longest go first.
std::vector<Chunk> Batcher::ready_decodes() const {
  std::vector<Chunk> chunks;
  std::int64_t decoding = 0;
  for (const SharedSequence& sequence : running_) {
    decoding += sequence->is_decoding() || sequence->awaits_token ? 1 : 0;
    if (sequence->is_decoding() && !sequence->awaits_token)
      chunks.push_back({sequence, sequence->computed, 1});
  }
  std::ranges::stable_sort(chunks, {}, [](const Chunk& chunk) { return chunk.sequence->turn; });
  chunks.resize(
      std::min({std::ssize(chunks), divide_up(decoding, limits_.stages), limits_.shapes.largest().sampled}));
  return chunks;
}

/// A prompt is admitted only once those before it have been chosen whole, and so finds their pages.
void Batcher::add_prompts(std::vector<Chunk>& chunks) {
  std::int64_t budget = prompt_budget(std::ssize(chunks));
  for (std::size_t place = 0; budget > 0; ++place) {
    const bool may_sample = std::ssize(chunks) < limits_.shapes.largest().sampled;
    const bool is_new = place == running_.size();
    if (is_new && !admit()) return;
    const SharedSequence& sequence = running_[place];
    // One that was preempted may find all but its last token in the prefix cache.
    if ((sequence->is_decoding() && !is_new) || sequence->awaits_token) continue;
    const std::int64_t count = std::min(budget, sequence->pending() - (may_sample ? 0 : 1));
    if (count == 0) return;
    chunks.push_back({sequence, sequence->computed, count});
    const bool has_next =
        place + 1 < running_.size() || (!waiting_.empty() && running_count() < limits_.sequences);
    if (count == budget || !chunks.back().samples() || !has_next) trim(chunks);
    commit(chunks.back());
    if (!chunks.back().samples()) return;
    budget -= count;
  }
}

/// What is known to wait is spread over enough micro-batches to keep all the stages at work on it.
std::int64_t Batcher::prompt_budget(std::int64_t decodes) const {
  const std::int64_t most = limits_.shapes.largest().tokens - decodes;
  if (limits_.stages == 1) return most;
  std::int64_t pending = 0;
  for (const SharedSequence& sequence : running_)
    pending += sequence->is_decoding() ? 0 : sequence->pending();
  for (std::int64_t place = 0; place < std::min(waiting_count(), limits_.sequences - running_count());
       ++place)
    pending += waiting_[place]->length();
  return std::min(most, std::max(chunk_tokens_min, pending / (2 * limits_.stages)));
}

void Batcher::trim(std::vector<Chunk>& chunks) const {
  const graph::BatchShape sizes = sizes_of(chunks);
  const std::int64_t excess = sizes.tokens - limits_.shapes.filled_by(sizes);
  if (limits_.shapes.holding(sizes).tokens - sizes.tokens > padding_max && excess < chunks.back().count)
    chunks.back().count -= excess;
}

/// A sequence gets pages for all the tokens that it has, and leaves one spare for each that is running.
bool Batcher::admit() {
  if (waiting_.empty() || running_count() >= limits_.sequences || waiting_.front()->awaits_token)
    return false;
  Sequence& sequence = *waiting_.front();
  // Its last token has to be computed, for the logits.
  while (limits_.shares_prefixes && pages_lacking(sequence) > 1) {
    const std::optional<PagePool::Hit> hit =
        pool_.share(sequence.prefix, tokens_of_page(sequence, sequence.published));
    if (!hit) break;
    sequence.pages.push_back(hit->page);
    sequence.prefix = hit->prefix;
    sequence.computed = ++sequence.published * kernels::page_tokens;
  }
  if (pages_lacking(sequence) + running_count() > pool_.available()) {
    release(sequence);
    return false;
  }
  while (pages_lacking(sequence) > 0) sequence.pages.push_back(pool_.take());
  if (!sequence.cached_prompt_tokens) {
    counts_.prompt_tokens += sequence.prompt_length;
    counts_.cached_prompt_tokens += sequence.cached_prompt_tokens.emplace(sequence.computed);
  }
  running_.push_back(std::move(waiting_.front()));
  waiting_.pop_front();
  return true;
}

void Batcher::commit(const Chunk& chunk) {
  Sequence& sequence = *chunk.sequence;
  sequence.computed += chunk.count;
  sequence.awaits_token = chunk.samples();
  sequence.turn = turn_;
  for (; limits_.shares_prefixes && sequence.published < sequence.computed / kernels::page_tokens;
       ++sequence.published)
    sequence.prefix = pool_.publish(sequence.pages[sequence.published], sequence.prefix,
                                    tokens_of_page(sequence, sequence.published));
}

void Batcher::preempt(std::size_t place) {
  const auto sequence = running_.begin() + static_cast<std::ptrdiff_t>(place);
  release(**sequence);
  waiting_.push_front(std::move(*sequence));
  running_.erase(sequence);
  ++counts_.preemptions;
}

void Batcher::release(Sequence& sequence) {
  pool_.release(std::exchange(sequence.pages, {}));
  sequence.computed = sequence.published = 0;
  sequence.prefix = 0;
}

}  // namespace troupe::pipeline
