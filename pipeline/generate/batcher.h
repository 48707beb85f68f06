#pragma once

#include <deque>

#include "pipeline/generate/token_batch.h"
#include "pipeline/plan/batch_shapes.h"

namespace troupe::pipeline {

/// Decides which tokens go into each micro-batch, and which sequences have pages. It knows no device.
///
/// The sequences that are decoding are dealt evenly over as many micro-batches as there are stages, and
/// prompts go beside them in chunks, in the order in which they came. When the pages run out, the youngest
/// sequence gives its own back and waits at the head of the queue, so the oldest always goes on.
class Batcher {
 public:
  struct Limits {
    BatchShapes shapes;
    std::int64_t stages = 1;
    std::int64_t sequences = 1;
    std::int64_t page_count = 0;      ///< Enough for any one sequence.
    std::int64_t idle_pages_max = 0;  ///< See PagePool.
    bool shares_prefixes = true;
  };

  struct Selection {
    std::vector<Chunk> chunks;
    graph::BatchShape shape;
  };

  explicit Batcher(Limits limits)
      : limits_(std::move(limits)), pool_(limits_.page_count, limits_.idle_pages_max) {}

  /// Sequences whose pages would go are preempted.
  void set_limits(Limits limits);

  void add(SharedSequence sequence) { waiting_.push_back(std::move(sequence)); }

  /// Its pages are free at once, even if a micro-batch still has it.
  void remove(const SharedSequence& sequence);

  /// For its successor, when the pages are lost: gives up all sequences, the oldest first, with nothing
  /// computed.
  std::vector<SharedSequence> take_all();

  /// Nothing if there is no work, or if enough is `in_flight`. The sequences that it samples await their
  /// tokens.
  std::optional<Selection> next(std::int64_t in_flight);

  const PagePool& pool() const { return pool_; }
  std::int64_t running_count() const { return std::ssize(running_); }
  std::int64_t waiting_count() const { return std::ssize(waiting_); }

  /// All but the generated tokens.
  const TokenCounts& counts() const { return counts_; }

 private:
  void find_room_for_decodes();
  std::vector<Chunk> ready_decodes() const;
  void add_prompts(std::vector<Chunk>& chunks);
  std::int64_t prompt_budget(std::int64_t decodes) const;
  void trim(std::vector<Chunk>& chunks) const;
  bool admit();
  void commit(const Chunk& chunk);
  void preempt(std::size_t place);
  void release(Sequence& sequence);

  Limits limits_;
  PagePool pool_;
  std::vector<SharedSequence> running_;  ///< The oldest first.
  std::deque<SharedSequence> waiting_;
  TokenCounts counts_;
  std::uint64_t turn_ = 0;
};

}  // namespace troupe::pipeline
