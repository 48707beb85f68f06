#include "kernels/plain_attention.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/elements.h"
#include "kernels/attention.h"
#include "kernels/sequence.h"

namespace troupe::kernels {
namespace {

/// Operands become stacks of matrices [batch, key heads, rows, size], in which the queries of a group of
/// heads follow each other. They are widened, so that only the results are rounded. A turn takes some whole
/// rows of the batch, or else some queries of one.
class PlainAttention : public PartList {
 public:
  PlainAttention(const Call& call, Bytes scores_max)
      : call_(call),
        attention_(*attention_of(call)),
        sizes_(call),
        is_forward_(std::holds_alternative<Attention>(call.primitive)),
        wide_(sizes_.element == ElementType::float64 ? ElementType::float64 : ElementType::float32) {
    const auto fitting =
        static_cast<std::int64_t>(scores_max.count() / (byte_width(wide_) * sizes_.heads * sizes_.keys));
    queries_per_turn_ = std::clamp<std::int64_t>(fitting, 1, sizes_.queries);
    rows_per_turn_ = std::clamp<std::int64_t>(fitting / sizes_.queries, 1, sizes_.batch);
  }

  /// No later one needs more room.
  void add_first_turn() { add_turn(0, 0); }

  void add_all_turns() {
    for (std::int64_t row = 0; row < sizes_.batch; row += rows_per_turn_) {
      for (std::int64_t query = 0; query < sizes_.queries; query += queries_per_turn_) add_turn(row, query);
    }
    if (keeps_statistics())
      add(Cast{}, {statistics().swapped(1, 2)}, output(sizes_.statistics(), sizes_.statistics_offset()));
  }

 private:
  void add_turn(std::int64_t row, std::int64_t query) {
    row_ = row;
    query_ = query;
    taken = keeps_statistics() ? memory::aligned(sizes_.statistics().bytes()) : Bytes{};
    // What outlasts a turn is reserved first, and so stays in its place.
    const Piece keys = matrices(own_rows(Piece::of_input(call_, 1)), /*is_needed=*/query == 0);
    const Piece values = matrices(own_rows(Piece::of_input(call_, 2)), /*is_needed=*/query == 0);
    if (is_forward_) {
      const Piece weights = weigh(query_matrices(0), keys);
      deliver(multiply(dropped(weights), values), own_queries(output(sizes_.result(), 0)));
    } else {
      differentiate(keys, values);
    }
  }

  Piece weigh(const Piece& queries, const Piece& keys) {
    const Piece stack = multiply(queries, keys.swapped(2, 3));
    std::vector inputs{by_heads(stack)};
    if (mask_of(call_) != nullptr)
      inputs.push_back(own_queries(Piece::of_input(call_, mask_input(call_))).swapped(1, 2));
    Attention shifted = attention_;
    if (shifted.diagonal) *shifted.diagonal += query_;
    if (keeps_statistics()) {
      const Shape& shape = inputs.front().operand.shape;
      const Piece own = add(AttentionWeights{shifted, AttentionWeights::Result::statistics}, inputs,
                            reserve({ElementType::float32, {shape.begin(), shape.end() - 1}}));
      add(Cast{}, {own.swapped(1, 2)}, own_queries(statistics()));
    }
    add(AttentionWeights{shifted}, inputs, inputs.front());
    return stack;
  }

  /// In place.
  Piece dropped(const Piece& stack) {
    if (!attention_.dropout) return stack;
    const Strides strides = dense_strides(Shape{sizes_.batch, sizes_.heads, sizes_.queries, sizes_.keys});
    add(AttentionDropout{*attention_.dropout, strides, row_ * strides[0] + query_ * strides[2]},
        {by_heads(stack), Piece::of_input(call_, call_.inputs.size() - 1)}, by_heads(stack));
    return stack;
  }

  Piece through_cap(const Piece& gradient, const Piece& queries, const Piece& keys) {
    if (attention_.soft_cap == 0) return gradient;
    Piece stack = multiply(queries, keys.swapped(2, 3));
    add(AttentionWeights{attention_, AttentionWeights::Result::cap_gradient},
        {by_heads(stack), by_heads(gradient)}, by_heads(stack));
    return stack;
  }

  /// Scores as [batch, heads, queries, keys].
  Piece by_heads(const Piece& stack) const {
    const Shape& shape = stack.operand.shape;
    return stack.reshaped({shape[0], sizes_.heads, shape[2] / sizes_.group(), sizes_.keys});
  }

  void differentiate(const Piece& keys, const Piece& values) {
    const Piece keys_gradient = reserve(keys.type());
    const Piece values_gradient = reserve(values.type());
    const Piece queries = query_matrices(0);
    const Piece weights = weigh(queries, keys);
    const Piece result_gradient = query_matrices(4);
    Piece scores = dropped(multiply(result_gradient, values.swapped(2, 3)));
    scores = through_cap(add(SoftmaxGradient{.factor = attention_.scale}, {weights, scores}, scores), queries,
                         keys);

    const auto gradient_of = [&](std::size_t input) {
      return output(sizes_.operand(input), sizes_.gradient_offset(input));
    };
    const auto sum_up = [&](const Piece& left, const Piece& right, const Piece& total, std::size_t input) {
      add(MatMul{}, query_ == 0 ? std::vector{left, right} : std::vector{left, right, total}, total);
      if (query_ + queries_per_turn_ >= sizes_.queries) deliver(total, own_rows(gradient_of(input)));
    };
    deliver(multiply(scores, keys), own_queries(gradient_of(0)));
    sum_up(scores.swapped(2, 3), queries, keys_gradient, 1);
    sum_up(dropped(weights).swapped(2, 3), result_gradient, values_gradient, 2);
  }

  bool keeps_statistics() const { return is_forward_ && attention_.keeps_statistics; }

  /// As [batch, queries, heads], in which each turn's are neighbours.
  Piece statistics() const {
    return {aligned_operand({ElementType::float32, {sizes_.batch, sizes_.queries, sizes_.heads}}),
            {Place::Area::workspace}};
  }

  static Piece output(const TensorType& type, std::size_t offset) {
    return {aligned_operand(type), Place{} + static_cast<std::int64_t>(offset)};
  }

  Piece own_rows(const Piece& all) const {
    return all.sliced(0, row_, std::min(rows_per_turn_, sizes_.batch - row_));
  }

  Piece own_queries(const Piece& all) const {
    return own_rows(all).sliced(1, query_, std::min(queries_per_turn_, sizes_.queries - query_));
  }

  Piece query_matrices(std::size_t input) {
    return matrices(own_queries(Piece::of_input(call_, input)), true);
  }

  Piece matrices(const Piece& given, bool is_needed) {
    const Piece source = given.swapped(1, 2);
    const Shape& shape = source.operand.shape;
    const Piece copy = reserve({wide_, shape});
    if (is_needed) add(Cast{}, {source}, copy);
    return copy.reshaped({shape[0], sizes_.key_heads, shape[1] / sizes_.key_heads * shape[2], shape[3]});
  }

  Piece multiply(const Piece& left, const Piece& right) {
    Shape shape = left.operand.shape;
    shape.back() = right.operand.shape.back();
    return add(MatMul{}, {left, right}, reserve({wide_, shape}));
  }

  void deliver(const Piece& stack, const Piece& target) {
    const Shape& shape = target.operand.shape;
    add(Cast{}, {stack.reshaped({shape[0], shape[2], shape[1], shape[3]}).swapped(1, 2)}, target);
  }

  const Call& call_;
  Attention attention_;
  AttentionSizes sizes_;
  bool is_forward_;
  ElementType wide_;
  std::int64_t rows_per_turn_ = 0;
  std::int64_t queries_per_turn_ = 0;

  // The present turn's first row and query.
  std::int64_t row_ = 0;
  std::int64_t query_ = 0;
};

}  // namespace

std::unique_ptr<Kernel> prepare_plain_attention(
    const Call& call, const std::function<std::unique_ptr<Kernel>(const Call& part)>& prepare,
    Bytes scores_max) {
  PlainAttention plain{call, scores_max};
  plain.add_all_turns();
  auto sequence = std::make_unique<Sequence>(plain.room);
  for (const Part& part : plain.parts) sequence->append(prepare(part.call), part);
  return sequence;
}

Bytes plain_attention_workspace(const Call& call, const std::function<Bytes(const Call& part)>& workspace_of,
                                Bytes scores_max) {
  PlainAttention plain{call, scores_max};
  plain.add_first_turn();
  return plain.workspace_with(workspace_of);
}

}  // namespace troupe::kernels
