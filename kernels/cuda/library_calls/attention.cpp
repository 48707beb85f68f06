#include "kernels/cuda/library_calls/attention.h"

#include <climits>
#include <utility>

#include "base/elements.h"
#include "kernels/cuda/library_calls/bias.h"

namespace troupe::kernels::cuda {
namespace {

/// The input of a gradient that holds the forward result and its statistics.
constexpr std::size_t record_input = 3;
constexpr std::size_t result_gradient_input = 4;

/// To sum a gradient in a fixed order, cuDNN stores that of all the scores. Beyond this it adds atomically.
constexpr Bytes stored_scores_max = 256_MiB;

/// None if it hides no key. cuDNN's best kernels for a single query take no causal mask.
std::optional<std::int64_t> hiding_diagonal(const Call& call) {
  const std::optional<std::int64_t> diagonal = attention_of(call)->diagonal;
  return diagonal < AttentionSizes{call}.keys - 1 ? diagonal : std::nullopt;
}

/// cuDNN's gradient pads its last tiles, and is reported to give NaN from the padding where all of a query's
/// scores are far below 0: for a single query, and for keys that end in the middle of a tile, unless a causal
/// mask hides what follows them.
bool has_sound_gradient(const AttentionSizes& sizes, std::optional<std::int64_t> diagonal) {
  const bool hides_padding = diagonal && sizes.queries + *diagonal <= sizes.keys;
  return sizes.queries > 1 && (hides_padding || sizes.keys % attention_tile != attention_tile / 2);
}

bool has_aligned_rows(const Operand& operand) {
  for (std::size_t axis = 0; axis + 1 < operand.shape.size(); ++axis) {
    const std::int64_t stride = operand.strides[axis];
    if (operand.shape[axis] > 1 && (stride <= 0 || stride % row_unit != 0)) return false;
  }
  return operand.is_aligned && operand.strides.back() == 1;
}

std::int64_t whole_tiles(std::int64_t count, std::int64_t tile = attention_tile) {
  return divide_up(count, tile) * tile;
}

Bytes stored_scores(const AttentionSizes& sizes) {
  return Bytes{byte_width(sizes.element)} * sizes.batch * sizes.heads * whole_tiles(sizes.queries) *
         whole_tiles(sizes.keys);
}

/// With too few queries to fill the GPU, cuDNN splits the keys, and keeps a result and two statistics in
/// float32 for each split. An H100 is full at 4,096 of them.
Bytes forward_workspace(const AttentionSizes& sizes) {
  const std::int64_t splits =
      sizes.batch * sizes.heads * sizes.queries * divide_up(sizes.keys, attention_tile / 2);
  return 64_KiB + Bytes{sizeof(float)} * std::min<std::int64_t>(splits, 8192) * (sizes.value_size + 2);
}

/// The gradients are summed in float32, for each head of the queries. A long call keeps the room for stored
/// scores that it does not use, so that no larger call plans less than a smaller.
Bytes gradient_workspace(const AttentionSizes& sizes) {
  const std::int64_t key_size = whole_tiles(sizes.key_size, 64);
  const std::int64_t sums = whole_tiles(sizes.queries) * (key_size + 2) +
                            whole_tiles(sizes.keys) * (key_size + whole_tiles(sizes.value_size, 64));
  return 64_KiB + Bytes{sizeof(float)} * sizes.batch * sizes.heads * sums +
         std::min(stored_scores(sizes), stored_scores_max);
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

bool suits_cudnn(const Call& call) {
  const AttentionSizes sizes{call};
  const std::optional<std::int64_t> diagonal = hiding_diagonal(call);
  const auto is_head_size = [](std::int64_t size) { return size > 0 && size % row_unit == 0 && size <= 256; };
  const bool meets_corner = diagonal == 0 || (diagonal > 0 && diagonal == sizes.keys - sizes.queries);
  const bool takes_masking = !diagonal || (meets_corner && mask_of(call) == nullptr);
  const std::int64_t count = element_count(call.output.shape);
  // cuDNN would draw other random numbers than the host.
  const bool is_plain = attention_of(call)->soft_cap == 0 && !attention_of(call)->dropout;
  return byte_width(sizes.element) == 2 && is_plain && takes_masking && is_head_size(sizes.key_size) &&
         is_head_size(sizes.value_size) && sizes.keys > 1 && count > 0 && count <= INT_MAX &&
         (std::holds_alternative<Attention>(call.primitive) || has_sound_gradient(sizes, diagonal));
}

std::optional<LibraryCall> attention_library_call(const Call& call) {
  if (!suits_cudnn(call)) return std::nullopt;
  const AttentionSizes sizes{call};
  const bool is_gradient = std::holds_alternative<AttentionGradient>(call.primitive);
  const bool has_mask = mask_of(call) != nullptr;
  LibraryCall library_call{std::max(is_gradient ? gradient_workspace(sizes) : forward_workspace(sizes),
                                    has_mask ? AttentionBias::workspace_bytes(call) : Bytes{})};
  library_call.core.call = {call.primitive, {}, call.output};
  const auto take_aligned = [&](std::size_t number) {
    const Piece input = Piece::of_input(call, number);
    library_call.take(has_aligned_rows(input.operand) ? input
                                                      : library_call.prepare(Cast{}, {input}, input.type()));
  };
  for (std::size_t input = 0; input < (is_gradient ? record_input + 1 : record_input); ++input)
    take_aligned(input);
  if (!has_mask) {
    if (is_gradient) take_aligned(result_gradient_input);
    return library_call;
  }
  AttentionBias masking{library_call, call};
  if (is_gradient) {
    library_call.take(masking.result_gradient(Piece::of_input(call, result_gradient_input)));
    library_call.take(masking.statistics(statistics_in(library_call.core.inputs[record_input], sizes)));
  } else {
    masking.finish_forward();
  }
  library_call.take(masking.bias());
  return library_call;
}

Piece statistics_in(Place record, const AttentionSizes& sizes) {
  return {aligned_operand({ElementType::float32, {sizes.batch, sizes.heads, sizes.queries, 1}}),
          record + static_cast<std::int64_t>(sizes.statistics_offset())};
}

Piece gradient_in(Place gradients, const AttentionSizes& sizes, std::size_t input) {
  return {aligned_operand(sizes.operand(input)),
          gradients + static_cast<std::int64_t>(sizes.gradient_offset(input))};
}

FusedAttention::FusedAttention(const Call& core) : scale(attention_of(core)->scale) {
  using enum Role;
  const Attention& attention = *attention_of(core);
  if (const auto diagonal = hiding_diagonal(core))
    causal = diagonal == 0 ? Corner::top_left : Corner::bottom_right;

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
  is_deterministic = stored_scores(sizes) <= stored_scores_max;
  if (has_bias) tensors[statistics] = Piece::of_input(core, result_gradient_input + 1);
  tensors[result_gradient] = given(result_gradient_input);
  for (std::size_t input = 0; const Role role : {queries_gradient, keys_gradient, values_gradient}) {
    const Piece gradient = gradient_in({}, sizes, input++);
    tensors[role] = {heads_first(gradient.operand), gradient.place};
  }
}

}  // namespace troupe::kernels::cuda
