#include "kernels/cuda/library_calls/query_blocks.h"

#include <algorithm>

#include "base/elements.h"
#include "kernels/cuda/library.h"
#include "kernels/cuda/library_calls/attention.h"
#include "kernels/cuda/library_calls/bias.h"

namespace troupe::kernels::cuda {
namespace {

/// What belongs to single queries is gathered with the queries outermost, where a block's are neighbours.
/// The gradients of the keys and the values are summed over the blocks in float32.
class BlockWriter : public PartList {
 public:
  BlockWriter(const Call& call, std::int64_t block_count)
      : call_(call), sizes_(call), block_count_(block_count) {}

  void add_forward() {
    const bool keeps_statistics = attention_of(call_)->keeps_statistics;
    const Piece result{aligned_operand(sizes_.result()), {}};
    const Piece statistics = statistics_in({}, sizes_);
    const Piece results = reserve_by_query(result, 1);
    const Piece logarithms = reserve_by_query(statistics, 2);
    for_each_block([&](const AttentionSizes& own) {
      const Piece record = reserve(keeps_statistics ? own.record() : own.result());
      add(call_.primitive, {queries_of(input(0), 1), input(1), input(2), queries_of(input(3), 1)}, record);
      gather({aligned_operand(own.result()), record.place}, 1, results);
      if (keeps_statistics) gather(statistics_in(record.place, own), 2, logarithms);
    });
    add(Cast{}, {results.swapped(0, 1)}, result);
    if (keeps_statistics) add(Cast{}, {logarithms.swapped(0, 2)}, statistics);
  }

  void add_gradient() {
    const Place kept = add(Cast{}, {input(3)}, reserve(sizes_.record())).place;  // Now it is aligned.
    const Piece queries = reserve_by_query(gradient_in({}, sizes_, 0), 1);
    const Piece sums[] = {reserve({ElementType::float32, sizes_.operand(1).shape}),
                          reserve({ElementType::float32, sizes_.operand(2).shape})};
    const Chain accumulate{{{.kind = Chain::Link::Kind::binary, .binary = BinaryFunction::add}}};
    for_each_block([&](const AttentionSizes& own) {
      const Piece record = reserve(own.record());
      add(Cast{}, {queries_of({aligned_operand(sizes_.result()), kept}, 1)},
          {aligned_operand(own.result()), record.place});
      add(Cast{}, {queries_of(statistics_in(kept, sizes_), 2)}, statistics_in(record.place, own));
      const Place gradients = add(call_.primitive,
                                  {queries_of(input(0), 1), input(1), input(2), record,
                                   queries_of(input(4), 1), queries_of(input(5), 1)},
                                  reserve(own.gradients()))
                                  .place;
      gather(gradient_in(gradients, own, 0), 1, queries);
      for (std::size_t number = 1; const Piece& sum : sums) {
        const Piece term = gradient_in(gradients, own, number++);
        first_ == 0 ? add(Cast{}, {term}, sum) : add(accumulate, {sum, term}, sum);
      }
    });
    add(Cast{}, {queries.swapped(0, 1)}, gradient_in({}, sizes_, 0));
    for (std::size_t number = 1; const Piece& sum : sums)
      add(Cast{}, {sum}, gradient_in({}, sizes_, number++));
  }

 private:
  /// The blocks have two sizes at most, since cuDNN compiles a gradient for each.
  void for_each_block(const auto& add_block) {
    const Bytes lasting = taken;
    AttentionSizes own = sizes_;
    for (std::int64_t block = 0; block < block_count_; ++block) {
      taken = lasting;
      first_ = sizes_.queries * block / block_count_;
      own.queries = count_ = sizes_.queries * (block + 1) / block_count_ - first_;
      add_block(own);
    }
  }

  Piece input(std::size_t number) const { return Piece::of_input(call_, number); }
  Piece queries_of(const Piece& all, std::size_t axis) const { return all.sliced(axis, first_, count_); }
  Piece reserve_by_query(const Piece& all, std::size_t axis) { return reserve(all.swapped(0, axis).type()); }

  void gather(const Piece& own, std::size_t axis, const Piece& by_query) {
    add(Cast{}, {own.swapped(0, axis)}, queries_of(by_query, 0));
  }

  const Call& call_;
  AttentionSizes sizes_;
  std::int64_t block_count_;

  // The present block's queries.
  std::int64_t first_ = 0;
  std::int64_t count_ = 0;
};

}  // namespace

std::optional<QueryBlocks> QueryBlocks::of(const Call& call, Bytes bias_max) {
  if (mask_of(call) == nullptr || attention_of(call)->diagonal || !suits_cudnn(call)) return std::nullopt;
  const auto fitting =
      static_cast<std::int64_t>(bias_max.count() / AttentionBias::bytes_per_query(call).count());
  const std::int64_t block_count = divide_up(AttentionSizes{call}.queries, std::max(fitting, attention_tile));
  if (block_count == 1) return std::nullopt;
  BlockWriter writer{call, block_count};
  std::holds_alternative<Attention>(call.primitive) ? writer.add_forward() : writer.add_gradient();
  for (Part& part : writer.parts) part.call.allows_tf32 = call.allows_tf32;
  return QueryBlocks{{std::move(writer.parts), writer.room}};
}

Bytes QueryBlocks::workspace() const { return workspace_with(cuda::workspace_bytes); }

}  // namespace troupe::kernels::cuda
