#include "kernels/cuda/recipes/attention.h"

#include <climits>
#include <utility>

#include "base/elements.h"
#include "kernels/cuda/recipes/bias.h"

namespace troupe::kernels::cuda {
namespace {

/// The input of a gradient that holds the forward result and its statistics.
constexpr std::size_t record_input = 3;
constexpr std::size_t result_gradient_input = 4;

/// cuDNN's gradient pads its last tiles, and has been seen to give NaN from the padding where all of a
/// query's scores are far below 0: for a single query, and for a bias over keys that end in the middle of a
/// tile.
bool has_sound_gradient(const AttentionSizes& sizes, bool has_mask) {
  return sizes.queries > 1 && (!has_mask || sizes.keys % 128 != 64);
}

bool suits_cudnn(const Call& call) {
  const AttentionSizes sizes{call};
  const std::optional<std::int64_t> diagonal = attention_of(call)->diagonal;
  const auto is_head_size = [](std::int64_t size) { return size > 0 && size % row_unit == 0 && size <= 256; };
  const bool has_mask = mask_of(call) != nullptr;
  const bool takes_masking =
      has_mask ? !diagonal
               : !diagonal || diagonal == 0 || (diagonal > 0 && diagonal == sizes.keys - sizes.queries);
  const std::int64_t count = element_count(call.output.shape);
  return byte_width(sizes.element) == 2 && takes_masking && is_head_size(sizes.key_size) &&
         is_head_size(sizes.value_size) && sizes.keys > 1 && count > 0 && count <= INT_MAX &&
         (std::holds_alternative<Attention>(call.primitive) || has_sound_gradient(sizes, has_mask));
}

bool has_aligned_rows(const Operand& operand) {
  for (std::size_t axis = 0; axis + 1 < operand.shape.size(); ++axis) {
    const std::int64_t stride = operand.strides[axis];
    if (operand.shape[axis] > 1 && (stride <= 0 || stride % row_unit != 0)) return false;
  }
  return operand.is_aligned && operand.strides.back() == 1;
}

/// A gradient is summed in float32, for each head of the queries. To do that in a fixed order, cuDNN also
/// stores the gradient of the scores.
Bytes attention_workspace(const AttentionSizes& sizes, bool is_gradient) {
  constexpr std::int64_t tile = 128;
  const std::int64_t queries = divide_up(sizes.queries, tile) * tile;
  const std::int64_t keys = divide_up(sizes.keys, tile) * tile;
  const std::int64_t sums = (queries + keys) * (sizes.key_size + sizes.value_size);
  return 64_KiB + Bytes(is_gradient ? sizes.batch * sizes.heads * (4 * sums + 2 * queries * keys) : 0);
}

/// From [batch, positions, heads, size]. cuDNN reads the stride of an axis of size 1 too.
Operand heads_first(Operand operand) {
  for (std::size_t axis = operand.shape.size() - 1; axis-- > 0;) {
    if (operand.shape[axis] == 1) operand.strides[axis] = operand.strides[axis + 1] * operand.shape[axis + 1];
  }
  std::swap(operand.shape[1], operand.shape[2]);
  std::swap(operand.strides[1], operand.strides[2]);
  return operand;
}

}  // namespace

std::optional<Recipe> attention_recipe(const Call& call) {
  if (!suits_cudnn(call)) return std::nullopt;
  const AttentionSizes sizes{call};
  const bool is_gradient = std::holds_alternative<AttentionGradient>(call.primitive);
  const bool has_mask = mask_of(call) != nullptr;
  Recipe recipe{std::max(attention_workspace(sizes, is_gradient),
                         has_mask ? AttentionBias::workspace_bytes(call) : Bytes{})};
  recipe.core.call = {call.primitive, {}, call.output};
  const auto take_aligned = [&](std::size_t number) {
    const Piece input = Piece::of_input(call, number);
    recipe.take(has_aligned_rows(input.operand) ? input : recipe.prepare(Cast{}, {input}, input.type()));
  };
  for (std::size_t input = 0; input < (is_gradient ? record_input + 1 : record_input); ++input)
    take_aligned(input);
  if (!has_mask) {
    if (is_gradient) take_aligned(result_gradient_input);
    return recipe;
  }
  AttentionBias masking{recipe, call};
  if (is_gradient) {
    recipe.take(masking.result_gradient(Piece::of_input(call, result_gradient_input)));
    recipe.take(masking.statistics(statistics_in(recipe.core.inputs[record_input], sizes)));
  } else {
    masking.finish_forward();
  }
  recipe.take(masking.bias());
  return recipe;
}

Piece statistics_in(Place record, const AttentionSizes& sizes) {
  return {aligned_operand({ElementType::float32, {sizes.batch, sizes.heads, sizes.queries, 1}}),
          record + static_cast<std::int64_t>(sizes.statistics_offset())};
}

FusedAttention::FusedAttention(const Call& core) : scale(attention_of(core)->scale) {
  using enum Role;
  const Attention& attention = *attention_of(core);
  if (attention.diagonal) causal = attention.diagonal == 0 ? Corner::top_left : Corner::bottom_right;

  const AttentionSizes sizes{core};
  const bool gives_gradients = std::holds_alternative<AttentionGradient>(core.primitive);
  const auto given = [&](std::size_t input) {
    return Piece{heads_first(core.inputs[input]), {Place::Area::input, input}};
  };
  const Place record = gives_gradients ? Place{Place::Area::input, record_input} : Place{};
  tensors = {{queries, given(0)},
             {keys, given(1)},
             {values, given(2)},
             {result, {heads_first(aligned_operand(sizes.result())), record}}};
  if (attention.keeps_statistics) tensors[statistics] = statistics_in(record, sizes);
  const bool has_bias = mask_of(core) != nullptr;
  if (has_bias) tensors[bias] = Piece::of_input(core, core.inputs.size() - 1);
  if (!gives_gradients) return;
  if (has_bias) tensors[statistics] = Piece::of_input(core, result_gradient_input + 1);
  tensors[result_gradient] = given(result_gradient_input);
  for (std::size_t input = 0; const Role role : {queries_gradient, keys_gradient, values_gradient}) {
    tensors[role] = {heads_first(aligned_operand(sizes.operand(input))),
                     Place{} + static_cast<std::int64_t>(sizes.gradient_offset(input))};
    ++input;
  }
}

}  // namespace troupe::kernels::cuda
