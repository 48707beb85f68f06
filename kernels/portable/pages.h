#pragma once

#include "kernels/pages.h"
#include "kernels/portable/work.h"

namespace troupe::kernels::portable {

/// An item is one element of a token's key or value.
struct StorePagesWork {
  static constexpr Form form = Form::items;
  static constexpr Types types = Types::none;

  ElementType element;
  PageLayout layout;
  Offsets<3> strides[2];  ///< Of the keys and the values.

  template <class>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    std::int64_t place = peel(index, layout.key_size + layout.value_size);
    const std::int64_t head = peel(index, layout.key_heads);
    const std::int64_t slot = at<std::int64_t>(buffers.inputs[2], index);
    if (slot < 0) return;
    const int input = place < layout.key_size ? 0 : 1;
    place -= input * layout.key_size;
    const std::int64_t page = slot / page_tokens;
    const std::int64_t token = slot % page_tokens;
    const std::int64_t from =
        index * strides[input][0] + head * strides[input][1] + place * strides[input][2];
    const std::int64_t to = input == 0 ? layout.keys_of(page, head) + place * page_tokens + token
                                       : layout.values_of(page, head) + token * layout.value_size + place;
    store_bits(buffers.output, element, to, load_bits(buffers.inputs[input], element, from));
  }
};

/// A PagedAttention divides each query's keys into segments, and deals those out to a few parts, so that even
/// one token fills a GPU. Each part leaves a record of floats in the workspace.
struct AttentionParts {
  static constexpr std::int64_t segment = 128;

  // The places in a record. The weights of a segment follow the sums.
  static constexpr int shift = 0;
  static constexpr int total = 1;
  static constexpr int sums = 2;

  explicit AttentionParts(const Call& call)
      : queries(call.output.shape[0] * call.output.shape[1]), value_size(call.output.shape[2]) {
    constexpr std::int64_t teams_wanted = 4096;
    const std::int64_t segments = divide_up(call.inputs[4].shape[1] * page_tokens, segment);
    count = smaller(divide_up(teams_wanted, queries), segments);
  }

  TROUPE_HOST_DEVICE std::int64_t record_floats() const { return sums + value_size + segment; }
  Bytes workspace() const { return Bytes{sizeof(float) * queries * count * record_floats()}; }

  std::int64_t queries;
  std::int64_t value_size;
  std::int64_t count = 1;  ///< For each query.
};

/// A team takes one part. Its members share the keys to score them, and then the columns of the values.
struct AttentionPartWork {
  static constexpr Form form = Form::rows;
  static constexpr Types types = Types::single;

  PagedAttention attention;
  ElementType element;
  PageLayout layout;
  AttentionParts parts;
  std::int64_t heads;
  Offsets<3> query_strides;
  std::int64_t table_stride;

  template <class T, class Team>
  TROUPE_HOST_DEVICE void row(const Team& team, const Buffers& buffers, std::int64_t index) const {
    float* record = &at<float>(buffers.output, index * parts.record_floats());
    float* sums = record + AttentionParts::sums;
    float* weights = sums + layout.value_size;
    const std::int64_t part = peel(index, parts.count);
    const std::int64_t head = peel(index, heads);
    const std::int64_t key_head = head / (heads / layout.key_heads);
    const std::int64_t sequence = at<std::int64_t>(buffers.inputs[3], index);
    const std::int64_t end = sequence < 0 ? 0 : at<std::int64_t>(buffers.inputs[2], index) + 1;
    const auto page_of = [&](std::int64_t position) {
      return at<std::int32_t>(buffers.inputs[4], sequence * table_stride + position / page_tokens);
    };
    const auto score_at = [&](std::int64_t position) {
      const std::int64_t query = index * query_strides[0] + head * query_strides[1];
      const std::int64_t key = layout.keys_of(page_of(position), key_head) + position % page_tokens;
      float sum = 0;
      for (std::int64_t i = 0; i < layout.key_size; ++i) {
        sum += load<float>(buffers.inputs[0], element, query + i * query_strides[2]) *
               load<float>(buffers.inputs[1], element, key + i * page_tokens);
      }
      const auto cap = static_cast<float>(attention.soft_cap);
      sum *= static_cast<float>(attention.scale);
      return cap > 0 ? cap * std::tanh(sum / cap) : sum;
    };

    float shift = -INFINITY;
    float total = 0;
    team.each(layout.value_size, [&](std::int64_t column) { sums[column] = 0; });
    for (std::int64_t first = first_seen(attention, end - 1) + part * AttentionParts::segment; first < end;
         first += parts.count * AttentionParts::segment) {
      const std::int64_t count = smaller(end - first, std::int64_t{AttentionParts::segment});
      const float peak = team.fold(
          count, shift, [&](std::int64_t i) { return weights[i] = score_at(first + i); },
          [](float a, float b) { return a < b ? b : a; });
      const float decay = std::exp(shift - peak);
      shift = peak;
      total = total * decay + sum_over<float>(team, count, [&](std::int64_t i) {
                return weights[i] = std::exp(weights[i] - peak);
              });
      team.synchronize();
      team.each(layout.value_size, [&](std::int64_t column) {
        float sum = sums[column] * decay;
        for (std::int64_t i = 0; i < count; ++i) {
          const std::int64_t value =
              layout.values_of(page_of(first + i), key_head) + (first + i) % page_tokens * layout.value_size;
          sum += weights[i] * load<float>(buffers.inputs[1], element, value + column);
        }
        sums[column] = sum;
      });
      team.synchronize();
    }
    team.each(1, [&](std::int64_t) {
      record[AttentionParts::shift] = shift;
      record[AttentionParts::total] = total;
    });
  }
};

/// An item joins the parts' records into one element of the result.
struct AttentionMergeWork {
  static constexpr Form form = Form::items;
  static constexpr Types types = Types::single;

  ElementType element;
  AttentionParts parts;

  template <class T>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    std::int64_t query = index;
    const std::int64_t column = peel(query, parts.value_size);
    const auto field = [&](std::int64_t part, std::int64_t place) {
      return at<float>(buffers.inputs[0], (query * parts.count + part) * parts.record_floats() + place);
    };
    // The parts that had no segment come last.
    std::int64_t used = 0;
    float peak = -INFINITY;
    for (; used < parts.count && field(used, AttentionParts::total) != 0; ++used)
      peak = std::fmax(peak, field(used, AttentionParts::shift));
    float total = 0;
    float sum = 0;
    for (std::int64_t part = 0; part < used; ++part) {
      const float weight = std::exp(field(part, AttentionParts::shift) - peak);
      total += weight * field(part, AttentionParts::total);
      sum += weight * field(part, AttentionParts::sums + column);
    }
    store(buffers.output, element, index, used > 0 ? sum / total : 0.0F);
  }
};

}  // namespace troupe::kernels::portable
