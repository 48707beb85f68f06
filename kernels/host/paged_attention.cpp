#include <algorithm>
#include <cmath>

#include "kernels/host/blocks.h"
#include "kernels/host/tuned.h"
#include "kernels/pages.h"

namespace troupe::kernels::host {
namespace {

class StorePagesKernel final : public TunedKernel {
 public:
  StorePagesKernel(const Call& call, Threads threads)
      : TunedKernel(threads), layout_(PageLayout::of(call)), keys_(call.inputs[0]), values_(call.inputs[1]) {}

  void launch(const Arguments& arguments) const override {
    threads_.share(keys_.shape[0], layout_.key_heads * layout_.head_elements() / page_tokens,
                   [&](Share share) {
                     for (std::int64_t token = share.first; token < share.end; ++token)
                       keys_.element == ElementType::float32 ? store<float>(arguments, token)
                                                             : store<std::uint16_t>(arguments, token);
                   });
  }

 private:
  template <class Stored>
  void store(const Arguments& arguments, std::int64_t token) const {
    const std::int64_t slot = portable::at<std::int64_t>(arguments.inputs[2], token);
    const std::int64_t page = slot / page_tokens;
    const std::int64_t place = slot % page_tokens;
    for (std::int64_t head = 0; slot >= 0 && head < layout_.key_heads; ++head) {
      const auto copy = [&](const Operand& operand, std::byte* data, std::int64_t start,
                            std::int64_t stride) {
        const Stored* from =
            &portable::at<Stored>(data, token * operand.strides[0] + head * operand.strides[1]);
        Stored* to = &portable::at<Stored>(arguments.output, start);
        for (std::int64_t i = 0, step = operand.strides[2], count = operand.shape[2]; i < count; ++i)
          to[i * stride] = from[i * step];
      };
      copy(keys_, arguments.inputs[0], layout_.keys_of(page, head) + place, page_tokens);
      copy(values_, arguments.inputs[1], layout_.values_of(page, head) + place * layout_.value_size, 1);
    }
  }

  PageLayout layout_;
  Operand keys_;
  Operand values_;
};

/// A query's softmax is taken over segments of keys that start at fixed positions, and those are merged in
/// order. So its bits are the same in a prompt or alone, and whichever thread takes a segment.
class PagedAttentionKernel final : public TunedKernel {
 public:
  PagedAttentionKernel(const Call& call, Threads threads)
      : TunedKernel(threads),
        attention_(std::get<PagedAttention>(call.primitive)),
        layout_(PageLayout::of(call)),
        queries_(call.inputs[0]),
        token_count_(queries_.shape[0]),
        group_(queries_.shape[1] / layout_.key_heads),
        table_length_(call.inputs[4].shape[1]),
        shares_segments_(threads.count() > 1 && token_count_ * layout_.key_heads < 4 * threads.count()),
        tile_tokens_(shares_segments_ ? 1 : std::clamp<std::int64_t>(tile_queries / group_, 1, token_count_)),
        record_floats_(round_up(layout_.value_size, page_tokens) + page_tokens) {}

  Bytes workspace() const override {
    return Bytes{sizeof(float) * (shared_floats() + scratch_floats() * threads_.count())};
  }

  void launch(const Arguments& arguments) const override {
    const Launch launch{*this, arguments};
    std::int64_t keys = 0;
    for (std::int64_t token = 0; token < token_count_; ++token) keys += launch.end_of(token);
    // Tasks differ in length, so they are dealt out in turn.
    const std::int64_t cost = keys * queries_.shape[1] * layout_.key_size / threads_.count();
    threads_.share(threads_.count(), cost, [&](Share share) { launch.attend(share); });
    if (shares_segments_) launch.merge_shared();
  }

 private:
  static constexpr std::int64_t segment = 256;
  static constexpr std::int64_t tile_queries = 24;

  /// Neighbouring tokens of one sequence, with the queries of one key head.
  struct Tile {
    std::int64_t token = 0;
    std::int64_t count = 0;
    std::int64_t key_head = 0;
  };

  /// A thread's memory. A record has a query's weighted values, and ends with its Exponentials.
  struct Scratch {
    float* queries;
    float* weights;
    float* records;  ///< Of the segment in hand,
    float* totals;   ///< and of those so far.
    float* page;     ///< For one that has to be widened.
  };

  std::int64_t tile_rows() const { return tile_tokens_ * group_; }
  std::int64_t segment_count() const { return divide_up(table_length_ * page_tokens, segment); }

  std::int64_t shared_floats() const {
    return shares_segments_ ? token_count_ * queries_.shape[1] * segment_count() * record_floats_ : 0;
  }

  std::int64_t scratch_floats() const {
    const std::int64_t key_floats = round_up(layout_.key_size, page_tokens);
    return tile_rows() * (key_floats + segment + 2 * record_floats_) +
           page_tokens * std::max(key_floats, record_floats_);
  }

  class Launch {
   public:
    Launch(const PagedAttentionKernel& kernel, const Arguments& arguments)
        : kernel_(kernel), vectors_(kernel.vectors_), layout_(kernel.layout_), arguments_(arguments) {}

    /// One past the last position that a token sees.
    std::int64_t end_of(std::int64_t token) const {
      return sequence_of(token) < 0 ? 0 : portable::at<std::int64_t>(arguments_.inputs[2], token) + 1;
    }

    void attend(Share share) const {
      const Scratch scratch = scratch_of(share.member);
      std::int64_t task = 0;
      const auto is_own = [&] {
        const std::int64_t owner = task++ % kernel_.threads_.count();
        return owner >= share.first && owner < share.end;
      };
      for_each_tile([&](const Tile& tile) {
        if (!kernel_.shares_segments_ && !is_own()) return;
        load_queries(tile, scratch);
        for_each_segment(tile, [&](std::int64_t first) {
          if (!kernel_.shares_segments_) {
            attend_segment(tile, first, scratch, scratch.records);
            merge(tile, scratch.records, scratch.totals);
          } else if (is_own()) {
            attend_segment(tile, first, scratch, shared_records(tile, first));
          }
        });
        if (!kernel_.shares_segments_) finish(tile, scratch.totals);
      });
    }

    void merge_shared() const {
      const Scratch scratch = scratch_of(0);
      for_each_tile([&](const Tile& tile) {
        clear(tile, scratch.totals);
        for_each_segment(
            tile, [&](std::int64_t first) { merge(tile, shared_records(tile, first), scratch.totals); });
        finish(tile, scratch.totals);
      });
    }

   private:
    std::int64_t sequence_of(std::int64_t token) const {
      return portable::at<std::int64_t>(arguments_.inputs[3], token);
    }
    std::int64_t start_of(std::int64_t token) const {
      return first_seen(kernel_.attention_, end_of(token) - 1);
    }
    std::int64_t rows_of(const Tile& tile) const { return tile.count * kernel_.group_; }
    ElementType element() const { return kernel_.queries_.element; }

    Exponentials& exponentials_of(float* records, std::int64_t row) const {
      return *reinterpret_cast<Exponentials*>(records + (row + 1) * kernel_.record_floats_ - page_tokens);
    }

    Scratch scratch_of(int member) const {
      float* next =
          floats(arguments_.workspace) + kernel_.shared_floats() + member * kernel_.scratch_floats();
      const auto take = [&](std::int64_t width) {
        return std::exchange(next, next + kernel_.tile_rows() * width);
      };
      return {take(round_up(layout_.key_size, page_tokens)), take(segment), take(kernel_.record_floats_),
              take(kernel_.record_floats_), take(0)};
    }

    float* shared_records(const Tile& tile, std::int64_t first) const {
      const std::int64_t place =
          (tile.token * layout_.key_heads + tile.key_head) * kernel_.segment_count() + first / segment;
      return floats(arguments_.workspace) + place * kernel_.group_ * kernel_.record_floats_;
    }

    template <class Visit>
    void for_each_tile(const Visit& visit) const {
      for (Tile tile; tile.token < kernel_.token_count_; tile.token += tile.count) {
        const auto follows = [&](std::int64_t token) {
          return sequence_of(token) == sequence_of(token - 1) && end_of(token) == end_of(token - 1) + 1;
        };
        const std::int64_t count_max = std::min(kernel_.tile_tokens_, kernel_.token_count_ - tile.token);
        for (tile.count = 1; tile.count < count_max && follows(tile.token + tile.count);) ++tile.count;
        for (tile.key_head = 0; tile.key_head < layout_.key_heads; ++tile.key_head) visit(tile);
      }
    }

    template <class Visit>
    void for_each_segment(const Tile& tile, const Visit& visit) const {
      const std::int64_t end = end_of(tile.token + tile.count - 1);
      for (std::int64_t first = start_of(tile.token) / segment * segment; first < end; first += segment)
        visit(first);
    }

    void clear(const Tile& tile, float* records) const {
      std::fill_n(records, rows_of(tile) * kernel_.record_floats_, 0.0F);
    }

    void load_queries(const Tile& tile, const Scratch& scratch) const {
      const Strides& strides = kernel_.queries_.strides;
      for (std::int64_t i = 0; i < tile.count; ++i) {
        const Matrix heads{advance(arguments_.inputs[0], element(), (tile.token + i) * strides[0]), element(),
                           strides[1], strides[2]};
        unpack(vectors_, heads.from(tile.key_head * kernel_.group_, 0), kernel_.group_, layout_.key_size,
               scratch.queries + i * kernel_.group_ * layout_.key_size, layout_.key_size);
      }
      clear(tile, scratch.totals);
    }

    void attend_segment(const Tile& tile, std::int64_t first, const Scratch& scratch, float* records) const {
      const std::int32_t* table =
          &portable::at<std::int32_t>(arguments_.inputs[4], sequence_of(tile.token) * kernel_.table_length_);
      const auto keys_at = [&](std::int64_t position) {
        return advance(arguments_.inputs[1], element(),
                       layout_.keys_of(table[position / page_tokens], tile.key_head));
      };
      const auto values_at = [&](std::int64_t position) {
        return advance(keys_at(position), element(), page_tokens * layout_.key_size);
      };
      const std::int64_t last = end_of(tile.token + tile.count - 1);
      const std::int64_t begin = std::max(first, start_of(tile.token) / page_tokens * page_tokens);
      const std::int64_t end = std::min(first + segment, last);
      float* weights = scratch.weights - first;

      for (std::int64_t position = begin; position < end; position += page_tokens) {
        const std::int64_t next = position + page_tokens;
        const Matrix keys = in_floats(keys_at(position), layout_.key_size, page_tokens, scratch.page);
        vectors_.multiply_pages(
            {scratch.queries, layout_.key_size, 1, floats(keys.data), keys.row_stride, page_tokens,
             weights + position, segment, rows_of(tile), page_tokens, layout_.key_size},
            next < end ? keys_at(next) : values_at(begin));
      }
      for (std::int64_t row = 0; row < rows_of(tile); ++row) {
        const std::int64_t token = tile.token + row / kernel_.group_;
        float* own = weights + row * segment;
        const std::int64_t low = std::clamp(start_of(token), begin, end);
        const std::int64_t high = std::clamp(end_of(token), low, end);
        exponentials_of(records, row) = weigh(own + low, high - low);
        std::fill(own + begin, own + low, 0.0F);
        std::fill(own + high, own + end, 0.0F);
      }
      // What lies beyond the last position was never written, and may not be multiplied even by zero.
      for (std::int64_t position = begin; position < end; position += page_tokens) {
        const std::int64_t next = position + page_tokens;
        const std::int64_t depth = std::min(page_tokens, end - position);
        const Matrix values = in_floats(values_at(position), depth, layout_.value_size, scratch.page);
        vectors_.multiply_pages(
            {weights + position, segment, 1, floats(values.data), values.row_stride, page_tokens, records,
             kernel_.record_floats_, rows_of(tile), layout_.value_size, depth, position > begin},
            next < end ? values_at(next) : keys_at(std::min(next, last - 1)));
      }
    }

    /// With rows of whole panels, where it lies if it can be.
    Matrix in_floats(std::byte* data, std::int64_t rows, std::int64_t columns, float* buffer) const {
      const Matrix stored{data, element(), columns, 1};
      const std::int64_t stride = round_up(columns, page_tokens);
      if (stored.has_float_rows() && stride == columns) return stored;
      if (stride == columns) {
        vectors_.widen(element(), data, 1, rows * columns, buffer);
      } else {
        std::fill_n(buffer, rows * stride, 0.0F);
        unpack(vectors_, stored, rows, columns, buffer, stride);
      }
      return float_rows(buffer, stride);
    }

    Exponentials weigh(float* scores, std::int64_t count) const {
      const auto scale = static_cast<float>(kernel_.attention_.scale);
      const auto cap = static_cast<float>(kernel_.attention_.soft_cap);
      if (count == 0) return {};
      if (cap > 0) {
        vectors_.scale(scores, scale / cap, nullptr, count, scores);
        vectors_.unary(UnaryFunction::tanh, scores, count, scores);
      }
      return vectors_.exponentiate(scores, cap > 0 ? cap : scale, count, scores);
    }

    void merge(const Tile& tile, float* records, float* totals) const {
      for (std::int64_t row = 0; row < rows_of(tile); ++row) {
        const Exponentials own = exponentials_of(records, row);
        Exponentials& all = exponentials_of(totals, row);
        if (own.total == 0) continue;
        const float shift = all.total == 0 ? own.shift : std::max(all.shift, own.shift);
        const float decay = all.total == 0 ? 0 : std::exp(all.shift - shift);
        const float weight = std::exp(own.shift - shift);
        float* sums = totals + row * kernel_.record_floats_;
        vectors_.scale(sums, decay, nullptr, layout_.value_size, sums);
        vectors_.scale(records + row * kernel_.record_floats_, weight, sums, layout_.value_size, sums);
        all = {shift, all.total * decay + own.total * weight};
      }
    }

    void finish(const Tile& tile, float* totals) const {
      const std::int64_t group = kernel_.group_;
      for (std::int64_t row = 0; row < rows_of(tile); ++row) {
        const float total = exponentials_of(totals, row).total;
        float* sums = totals + row * kernel_.record_floats_;
        vectors_.scale(sums, total == 0 ? 0 : 1 / total, nullptr, layout_.value_size, sums);
        const std::int64_t query =
            ((tile.token + row / group) * layout_.key_heads + tile.key_head) * group + row % group;
        Writer{element(), arguments_.output}.write(vectors_, query * layout_.value_size, layout_.value_size,
                                                   sums);
      }
    }

    const PagedAttentionKernel& kernel_;
    const Vectors& vectors_;
    const PageLayout& layout_;
    const Arguments& arguments_;
  };

  PagedAttention attention_;
  PageLayout layout_;
  Operand queries_;
  std::int64_t token_count_;
  std::int64_t group_;
  std::int64_t table_length_;
  bool shares_segments_;  ///< There are too few queries to give each thread its own.
  std::int64_t tile_tokens_;
  std::int64_t record_floats_;
};

}  // namespace

std::unique_ptr<TunedKernel> tune_pages(const Call& call, Threads threads) {
  if (is_any_of<StorePages>(call)) return std::make_unique<StorePagesKernel>(call, threads);
  return std::make_unique<PagedAttentionKernel>(call, threads);
}

}  // namespace troupe::kernels::host
